from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from efficare.data.collate import collate_stays
from efficare.data.dataset import Dataset
from efficare.data.reading import map_stays
from efficare.data.store import Allocator
from efficare.tasks.base import Sampling
from efficare.tasks.builtin import DECOMPENSATION
from tests.support.loaders import make_dataloader, make_loss, make_store
from tests.support.stays import make_tiny_network, make_tiny_stays, make_tiny_vocabulary
from trainer.dataloader import shuffle_stays
from trainer.rank_events import assign_ranks, read_event_store, split_by_cost


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30), st.integers(1, 9), st.integers(1, 20))
def test_rank_plans_cover_every_stay_once_in_full_batches(row_group_ids, world_size, batch_size):
    stays, events = make_tiny_stays(np.arange(len(row_group_ids)) + 1)
    stays = replace(stays, row_group_id=np.sort(row_group_ids))
    ranks = assign_ranks(stays, world_size, 720)
    assert len(set(zip(stays.row_group_id, ranks, strict=True))) == len(set(row_group_ids))
    loss = make_loss(make_tiny_network("default"))
    dataloader = replace(
        make_dataloader(loss, make_store(stays, events, make_tiny_vocabulary()), batch_size), ranks=ranks
    )
    plans = [replace(dataloader, process_group=SimpleNamespace(rank=rank)).plan_epoch(1) for rank in range(world_size)]
    for rank, plan in enumerate(plans):
        assert sorted(plan.stay_indices) == list(range(np.count_nonzero(ranks == rank)))
    batch_sizes = sum(np.diff(plan.step_offsets) for plan in plans)
    assert set(batch_sizes[:-1]) <= {batch_size}
    # Over all ranks, a task's weights sum to 1 in each step that has a sample of it.
    for task_index in range(len(loss.tasks)):
        totals = np.zeros(len(batch_sizes))
        for plan in plans:
            row, _, weight = plan.targets[task_index]
            np.add.at(totals, np.searchsorted(plan.stay_offsets[plan.step_offsets], row, "right") - 1, weight)
        assert set(totals.round(4)) <= {0, 1}


def test_shuffle_balances_rank_costs_and_differs_by_seed():
    costs = np.random.default_rng(0).exponential(size=2000)
    ranks = np.arange(2000) % 2
    first, second = (shuffle_stays(costs, ranks, np.random.default_rng(seed)) for seed in (1, 2))
    assert set(first[:100]) != set(second[:100])
    assert np.abs(np.cumsum(costs[first] * (2 * ranks[first] - 1)))[:1800].max() <= 2 * costs.max()


@given(st.lists(st.integers(1, 1000), max_size=20), st.integers(0, 5))
def test_split_by_cost_partitions_stays(costs, part_count):
    parts = [np.arange(len(costs))[part].tolist() for part in split_by_cost(np.array(costs), part_count)]
    assert all(parts)
    assert len(parts) <= max(1, part_count)
    assert [stay for part in parts for stay in part] == list(range(len(costs)))


@pytest.mark.parametrize("world_size", [1, 3, 40])
@pytest.mark.parametrize("cache_bytes", [0, 300_000, 1_000_000_000])
def test_store_read_through_petastorm_matches_collated_stays(small, world_size, cache_bytes):
    dataset = Dataset(small)
    all_stays, vocabulary = dataset.get_stay_arrays("train"), dataset.read_vocabulary()
    ranks = assign_ranks(all_stays, world_size, 100)
    for rank in {0, world_size - 1}:
        stays = all_stays.take(ranks == rank)
        store = read_event_store(dataset, vocabulary, stays, 100, Allocator(cache_bytes), 2)
        arrays = (store.token, store.bin, store.value, store.segment_offsets, store.demographics_index)
        assert sum(array.nbytes for array in arrays if not isinstance(array.base, np.memmap)) <= cache_bytes
        events = [stay for part in map_stays(dataset, vocabulary, stays, lambda _, events: events) for stay in part]
        order = np.random.default_rng(0).permutation(len(stays))
        hours = np.minimum(stays.bucket_counts[order], 100)
        expected = collate_stays(stays.take(order), [events[stay] for stay in order], vocabulary, hours)
        actual = store.select_batch(order)
        torch.testing.assert_close(vars(actual), vars(replace(expected, source_index=None)), equal_nan=True)


def test_weighted_samples_estimate_the_positive_rate_from_denser_positives():
    stays, events = make_tiny_stays([400] * 300, events_per_hour=0)
    dies = np.arange(len(stays)) % 2 == 0
    stays = replace(
        stays,
        mortality=dies.astype(float),
        death_hour=np.where(dies, 400, np.inf),
        last_decompensation_hour=np.full(len(stays), 400),
    )
    loss = make_loss(make_tiny_network("default"))
    dataloader = make_dataloader(loss, make_store(stays, events, make_tiny_vocabulary()), 64)
    samples, weight = dataloader.draw_samples(DECOMPENSATION, stays, Sampling(720, stride=24, seed=1))
    assert (np.diff(samples.stay_index) >= 0).all()
    assert set(np.bincount(samples.stay_index, samples.label)[dies]) == {4}
    assert np.average(samples.label, weights=weight) == pytest.approx(0.5 * 24 / 400, rel=0.02)
