"""Runs the map and reduce functions of a Spark job serially in this process.

Most tests build a tiny dataset, to check parsing or as a fixture, and Spark scheduling would take nearly all of their
time. Tests that request the `spark` fixture use real Spark, and one of them checks that both write the same files.
"""

import pickle
from collections import defaultdict
from contextlib import nullcontext

from pyspark import cloudpickle

from spark_jobs.shuffle import PartitionInput


class SerialRunner:
    parallelism = 1

    def run_job(self, job):
        # Like an executor, each task gets a copy, so it cannot depend on the driver's state or change it.
        serialized = cloudpickle.dumps((job.context, job.inputs, job.mapper, job.reducers))
        context, inputs, mapper, reducers = pickle.loads(serialized)
        blocks = [block for task_input in inputs for block in mapper(context, task_input)]
        for reducer in reducers:
            partitions = defaultdict(list)
            for block in blocks:
                partitions[block.shard].append(block)
            blocks = [
                block
                for shard in range(job.shard_count)
                for block in reducer(context, shard, PartitionInput(partitions[shard]))
            ]
        return PartitionInput(blocks)


def open_serial_runner(master, core_count, output_directory):
    return nullcontext(SerialRunner())
