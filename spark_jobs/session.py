"""Runs jobs on a Spark context that logs nothing, listens only on loopback if local, and raises one-line errors.

Shuffled rows are opaque blocks, which leave Spark SQL nothing to optimize. Jobs therefore use RDDs, which start in half
the time.
"""

import logging
import os
import pickle
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

import pyarrow as pa
from py4j.java_gateway import JavaGateway
from py4j.protocol import Py4JJavaError
from pyspark import RDD, Broadcast, SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError, PythonException
from pyspark.java_gateway import launch_gateway
from pyspark.sql import DataFrame, SparkSession

from efficare.utils.console import track_progress
from efficare.utils.errors import InputError
from efficare.utils.locations import is_url
from efficare.utils.workers import tune_gc_and_malloc
from spark_jobs.config import is_spark_submit
from spark_jobs.shuffle import Job, PartitionInput, ShuffleBlock

USER_ERROR = re.compile(
    rf"^\s*(?:{InputError.__module__}\.InputError|OSError|PermissionError|FileNotFoundError): (.*)$", re.M
)
DEFAULTS = {
    "spark.app.name": "efficare",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
    # Rows are large and already compressed.
    "spark.shuffle.compress": "false",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
}
LOCAL_ONLY = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
# Each local task slot is a Python process of up to a gigabyte.
MAX_LOCAL_CORES = 8


class SparkRunner:
    def __init__(self, spark_context: SparkContext) -> None:
        self.spark_context = spark_context
        self.parallelism: int = spark_context.defaultParallelism

    def run_job(self, job: Job) -> PartitionInput:
        """Return the blocks that the job's last stage yields."""
        spark_context, task_count = self.spark_context, len(job.inputs)
        context, inputs = spark_context.broadcast(job.context), spark_context.broadcast(job.inputs)
        run_task = partial(run_mapper, job.mapper, context, inputs)
        if job.runs_as_udf:
            tasks = SparkSession.builder.getOrCreate().range(task_count, numPartitions=task_count)
            return PartitionInput(pickle.loads(row.block) for row in self.collect(job, apply_udf(tasks, run_task)))
        blocks = spark_context.parallelize(range(task_count), task_count).flatMap(run_task)
        for reducer in job.reducers:
            shuffled = blocks.keyBy(attrgetter("shard")).partitionBy(job.shard_count, int).values()
            blocks = shuffled.mapPartitionsWithIndex(partial(run_reducer, reducer, context))
        return PartitionInput(self.collect(job, blocks))

    def collect(self, job: Job, rows: RDD | DataFrame) -> list:
        with ThreadPoolExecutor(1) as pool, track_progress(job.title, 1 if job.get_progress else None) as advance:
            future = pool.submit(rows.collect)
            try:
                while wait([future], timeout=1).not_done:
                    if job.get_progress:
                        with suppress(OSError):  # a progress bar must not fail the job
                            advance(job.get_progress())
            finally:
                if not future.done():
                    self.spark_context.cancelAllJobs()
            return future.result()


def run_mapper(mapper: Callable, context: Broadcast, inputs: Broadcast, task_index: int) -> Iterable[ShuffleBlock]:
    tune_gc_and_malloc()  # Spark runs the garbage collector after every task
    return mapper(context.value, inputs.value[task_index])


def run_reducer(
    reducer: Callable, context: Broadcast, shard: int, blocks: Iterable[ShuffleBlock]
) -> Iterable[ShuffleBlock]:
    tune_gc_and_malloc()
    return reducer(context.value, shard, PartitionInput(blocks))


def apply_udf(tasks: DataFrame, run_task: Callable[[int], Iterable[ShuffleBlock]]) -> DataFrame:
    def run_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for index in (index for batch in batches for index in batch["id"].to_pylist()):
            yield from (pa.record_batch({"block": [pickle.dumps(block)]}) for block in run_task(index))

    return tasks.mapInArrow(run_tasks, "block binary")


@contextmanager
def open_spark_runner(master: str | None, core_count: int, output_directory: Path) -> Iterator[SparkRunner]:
    """Start a context, or reuse the active one and leave it running. Options of spark-submit override DEFAULTS."""
    with warnings.catch_warnings(), create_shuffle_directory(output_directory) as shuffle_directory:
        # Spark warns about the version of pandas, though no data reaches it as pandas.
        warnings.filterwarnings("ignore", ".*pandas", FutureWarning)
        active_context = SparkContext._active_spark_context
        local_master = f"local[{min(core_count, MAX_LOCAL_CORES)}]"
        spark_context = active_context or start_context(master, local_master, shuffle_directory)
        try:
            yield SparkRunner(spark_context)
        except (PythonException, Py4JJavaError) as error:
            if messages := USER_ERROR.findall(str(error)):
                raise InputError(messages[-1]) from None
            raise
        finally:
            if active_context is None:
                spark_context.stop()


@contextmanager
def create_shuffle_directory(output_directory: Path) -> Iterator[str]:
    """Yield a private temporary directory on the disk of the output, since shuffle files hold patient data."""
    with ExitStack() as stack:
        parent = None if is_url(output_directory) else output_directory
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="shuffle-", dir=parent))
        if "," in directory:  # Spark would read a comma-separated list
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shuffle")
            link.symlink_to(directory)
            directory = str(link)
        yield directory


def start_context(master: str | None, local_master: str, shuffle_directory: str) -> SparkContext:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    is_second_context = SparkContext._gateway is not None
    SparkContext._ensure_initialized(gateway=launch_jvm_async().result())
    conf = SparkConf()
    if master or conf.get("spark.master", "local[*]") == "local[*]":
        conf.setMaster(master or local_master)
    is_local = str(conf.get("spark.master")).startswith("local")
    # On a cluster, the cluster manager sets the executors' shuffle directories.
    local_settings = LOCAL_ONLY | {"spark.local.dir": shuffle_directory}
    for key, value in (DEFAULTS | (local_settings if is_local else {})).items():
        conf.setIfMissing(key, value)
    if is_second_context:
        # The JVM outlives a context, and caches the previous context's shuffle directory.
        utilities = getattr(SparkContext._jvm, "org.apache.spark.util.Utils$")
        getattr(utilities, "MODULE$").clearLocalRootDirs()
    return SparkContext(conf=conf)


@cache
def launch_jvm_async() -> Future[JavaGateway | None]:
    """Start the JVM in the background, so that a command can read its input meanwhile. It exits with this process."""
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    return ThreadPoolExecutor(1).submit(lambda: None if is_spark_submit() or SparkContext._gateway else launch_jvm())


def launch_jvm() -> JavaGateway:
    """Start the JVM with its log captured. The log is shown only if it fails to start."""
    conf = SparkConf(loadDefaults=False)
    conf.set("spark.driver.extraJavaOptions", "-XX:+UseSerialGC -XX:TieredStopAtLevel=1")
    with tempfile.TemporaryFile("w+") as log:
        try:
            return launch_gateway(conf, {"stderr": log})
        except PySparkRuntimeError:
            launch_jvm_async.cache_clear()
            log.seek(0)
            raise InputError(
                f"Spark needs Java 17 or later, and could not start it ({log.readline().strip()}). "
                "On Debian or Ubuntu: apt-get install openjdk-17-jre-headless"
            ) from None
