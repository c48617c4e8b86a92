"""Event stores, data loaders and losses for stays that are in memory."""

from dataclasses import replace

import numpy as np
import torch

from efficare.data.collate import collate_stays
from efficare.data.store import Allocator, EventStore
from efficare.distributed import SINGLE_PROCESS
from efficare.models.recipe import MAX_TRAINING_HOURS
from efficare.models.registry import get_model_entry
from efficare.tasks.builtin import TASKS
from trainer.dataloader import DataLoader
from trainer.optim import MultitaskLoss
from trainer.rank_events import RankEvents, assign_ranks


def make_store(stays, events, vocabulary, copy_count=1, free_bytes=np.inf):
    batch = collate_stays(stays, events, vocabulary, np.minimum(stays.bucket_counts, MAX_TRAINING_HOURS))
    copies = stays.take(np.tile(np.arange(len(stays)), copy_count))
    if copy_count > 1:
        copies = replace(copies, stay=np.arange(len(copies)))
    return EventStore(copies, MAX_TRAINING_HOURS, vocabulary, [batch] * copy_count, Allocator(free_bytes))


def make_loss(network, tasks=TASKS, positive_weight=1.0):
    config = network.config
    weights = torch.full((config.heads.training_width,), positive_weight, device=network.events.bias.device)
    return MultitaskLoss(network, config.get_objectives(tasks), get_model_entry(config.preset).recipe, weights)


def make_dataloader(loss, store, batch_size, thread_count=1):
    """Return a single-process loader of `store`, on the device of `loss`."""
    events = RankEvents(store, loss.positive_weight.device, thread_count)
    ranks = assign_ranks(store.stays, 1, MAX_TRAINING_HOURS)
    heads = loss.network.config.heads
    return DataLoader(events, store.stays, ranks, loss.tasks, heads, loss.recipe, batch_size, 0, SINGLE_PROCESS)


def load_microbatches(loss, store, batch_size):
    """Return the first epoch, as one microbatch per step."""
    dataloader = make_dataloader(loss, store, batch_size)
    return [microbatch for (microbatch,) in dataloader.load_steps(dataloader.plan_epoch(1))]
