"""Runs two steps on fixed stays, the second with fewer stays than ranks, in one process or under a launcher."""

import sys
import time
from dataclasses import replace
from itertools import compress

import numpy as np
import psutil
import torch

from tests.support.loaders import make_dataloader, make_loss, make_store
from tests.support.stays import make_tiny_network, make_tiny_stays, make_tiny_vocabulary
from trainer.launchers import init_process_group
from trainer.optim import Optimizer, train_step
from trainer.rank_events import split_by_cost


def run_train_steps(process_group, threads=1):
    network = make_tiny_network("paper")  # Eval mode, because dropout masks would differ between ranks.
    loss = make_loss(network, positive_weight=3.0)
    optimizer = Optimizer(network, loss.recipe, 0.001, process_group)
    gradients = []
    for hours in ([60, 7, 90, 2, 50], [55]):
        stays, events = make_tiny_stays(hours)
        ranks = np.arange(len(stays)) % process_group.size
        is_local = ranks == process_group.rank
        store = make_store(stays.take(is_local), list(compress(events, is_local)), make_tiny_vocabulary())
        dataloader = replace(
            make_dataloader(loss, store, len(stays)), stays=stays, ranks=ranks, process_group=process_group
        )
        plan = dataloader.plan_epoch(1)
        parts = split_by_cost(np.diff(plan.stay_offsets), threads)
        train_step(optimizer, loss, [plan.build_microbatch(store, part.start, part.stop) for part in parts])
        optimizer.finish_step()
        gradients.append(optimizer.reduce_buffer.clone())
    return torch.stack(gradients), optimizer.weights


if __name__ == "__main__":
    group = init_process_group()
    results = run_train_steps(group)
    group.run_on_main_process(lambda: time.sleep(float(sys.argv[2])))
    addresses = [socket.laddr.ip.removeprefix("::ffff:") for socket in psutil.Process().net_connections("tcp")]
    torch.save([*results, addresses], f"{sys.argv[1]}/{group.rank}.pt")
    group.close()
