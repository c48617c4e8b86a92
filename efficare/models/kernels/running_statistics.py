"""Running statistics of each tracked token within a stay: level, range, change, frequency and recency.

A numeric value is encoded as its normal score within its item. A text token is encoded as 1 when its item is charted
with that text and as 0 when it is charted with another. Values within an hour are averaged, so their order has no
effect. There are no learned parameters, so the Numba backend needs no backward pass.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from efficare.data.collate import Batch, copy_to_device
from efficare.data.vocabulary import Vocabulary
from efficare.models.kernels import slot_statistics as statistic
from efficare.models.kernels.backends import Backend
from efficare.models.kernels.scan import scan_with_decay
from efficare.models.kernels.simd import LANES, allocate_aligned
from efficare.models.kernels.slot_statistics import NO_SLOT, STATE_SIZE, STATISTIC_COUNT, SlotTables, compute_statistics

# Scores are in [-1, 1]. The running maximum requires positive inputs, so this offset is added first.
OFFSET = 2


class RunningStatistics(nn.Module):
    """Computes the statistics of one feature slot per entry of `tokens`, which may contain duplicates.

    `half_lives` is (long, short). Quantile ranks are clipped to [extreme_rank, 1 - extreme_rank], and their normal
    scores are divided by `extreme_score`, which scales them to [-1, 1].
    """

    slot_of_token: Tensor
    counter_of_token: Tensor
    total_of_slot: Tensor
    counter_of_slot: Tensor
    quantiles: Tensor
    scores: Tensor

    def __init__(
        self,
        vocabulary: Vocabulary,
        tokens: Sequence[int],
        half_lives: tuple[float, float],
        extreme_rank: float,
        extreme_score: float,
    ) -> None:
        super().__init__()
        tokens = list(tokens)
        self.half_lives = half_lives
        self.decays = [0.5 ** (1 / half_life) for half_life in self.half_lives]
        self.slot_count = len(tokens)
        self.state_size = len(tokens) * STATE_SIZE
        slot_of_token = np.full(len(vocabulary), NO_SLOT)
        slot_of_token[tokens] = np.arange(len(tokens))
        # A numeric slot counts its token's values. The text tokens of an item use one counter of all the item's events.
        counter_of_token = np.full(len(vocabulary), NO_SLOT)
        for slot in np.flatnonzero(~vocabulary.is_numeric[tokens]):
            counter_of_token[vocabulary.items == vocabulary.items[tokens[slot]]] = slot
        ranks = torch.from_numpy(vocabulary.quantile_ranks[tokens].clip(extreme_rank, 1 - extreme_rank))
        tables = {
            "slot_of_token": slot_of_token,
            "counter_of_token": counter_of_token,
            # A repeated token's events are summed in one of its slots, and its other slots read that sum.
            "total_of_slot": slot_of_token[tokens],
            "counter_of_slot": np.where(vocabulary.is_numeric[tokens], slot_of_token[tokens], counter_of_token[tokens]),
            "quantiles": vocabulary.quantiles[tokens],
            "scores": torch.special.ndtri(ranks).numpy() / extreme_score,
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, batch: Batch, rows: np.ndarray | Tensor, backend: Backend) -> Tensor:
        """Return shape (len(rows), STATISTIC_COUNT, slots padded to a multiple of LANES). `rows` must be ascending."""
        if backend == "numba" and batch.gate is None:
            return self.forward_numba(batch, rows)
        if backend == "triton":
            from efficare.models.kernels.triton_statistics import compute_statistics_triton

            return compute_statistics_triton(self.select_tables(batch), batch, rows, self.decays)
        return self.forward_torch(batch, rows)

    def select_tables(self, batch: Batch) -> SlotTables:
        token_tables = (self.slot_of_token[batch.tokens], self.counter_of_token[batch.tokens])
        return SlotTables(*token_tables, self.total_of_slot, self.counter_of_slot, self.quantiles, self.scores)

    def aggregate_hourly(self, batch: Batch, gate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gated hourly sums of scores and presence (copies, rows, slots), and the counts (rows, slots)."""
        copy_count, event_count = gate.shape
        row_count = len(batch.hour) // copy_count
        token = batch.tokens[batch.token[:event_count]]
        slot = self.slot_of_token[token]
        counter = self.counter_of_token[token]
        value = batch.value[:event_count]
        row = batch.get_event_segments(event_count) // batch.source_count
        if batch.gate is not None:
            # Attribution runs on the CPU, where it is faster to drop the events that update no slot.
            (selected,) = torch.nonzero((slot != NO_SLOT) | (counter != NO_SLOT), as_tuple=True)
            columns = (slot, counter, row, value, gate)
            slot, counter, row, value, gate = (column.index_select(-1, selected) for column in columns)
        is_text = (slot != NO_SLOT) & self.quantiles[slot, 0].isnan()
        is_number = (slot != NO_SLOT) & ~is_text & ~value.isnan()
        score = torch.where(is_number, self.compute_normal_scores(slot, value), is_text.float())

        def sum_by_slot(column: Tensor, values: Tensor) -> Tensor:
            sums = values.new_zeros(len(values), (row_count + 1) * self.slot_count)  # the last row takes padding events
            cell_index = row * self.slot_count + column.clamp(min=0)
            return sums.index_add(1, cell_index, values).unflatten(1, (-1, self.slot_count))[:, :-1]

        def count_by_slot(weight: Tensor) -> Tensor:
            counters = sum_by_slot(slot, weight * is_number) + sum_by_slot(counter, weight * (counter != NO_SLOT))
            return counters.gather(2, self.counter_of_slot.expand_as(counters))

        totals = sum_by_slot(slot, gate * score)
        totals = totals.gather(2, self.total_of_slot.expand_as(totals))
        return totals, count_by_slot(gate), count_by_slot(torch.ones_like(value)[None])[0]

    def forward_torch(self, batch: Batch, row_indices: np.ndarray | Tensor) -> Tensor:
        """Compute the reference statistics. A gate scales an event's score and presence, but not a mean's denominator.

        A gated batch contains copies of one stay, so gate-independent terms are computed for the first copy only.
        """
        if batch.gate is None:
            gate = torch.ones_like(batch.value)[None]
        else:
            last_rows = batch.stay_offsets[1:] - 1
            assert np.array_equal(row_indices, last_rows), "a gated batch must select each stay's last row"
            gate = batch.gate.view(len(row_indices), -1)
            row_indices = row_indices[:1]
        total, presence, count = self.aggregate_hourly(batch, gate)
        value = total / count.clamp(min=1)
        present = presence / count.clamp(min=1)
        is_observed = count > 0
        row = torch.arange(len(count), device=count.device)[:, None]
        hour = batch.hour[: len(count), None]
        last_row = torch.where(is_observed, row, -1).cummax(0).values
        previous_row = pad(last_row, (0, 0, 1, 0), value=-1)[:-1]
        is_first = previous_row < row - hour
        change = value - gather_rows(value, torch.where(is_first, row, previous_row))
        gap = row - previous_row.maximum(row - hour)

        # The row of each slot's last observation. An unobserved slot uses the stay's first row, which contains zeros.
        rows = copy_to_device(row_indices, count.device)
        last = last_row.maximum(row - hour)[rows]
        age = row[rows] - last

        def accumulate(hourly: Tensor, decay: float = 1.0, use_maximum: bool = False) -> Tensor:
            if batch.gate is None:
                return gather_rows(scan_with_decay(hourly, batch, decay, use_maximum), last)
            # Only the last hour is requested, so a reduction replaces the scan. Rows after `last` contain zeros.
            if use_maximum:
                return hourly.amax(-2, keepdim=True)
            return (hourly if decay == 1 else hourly * decay ** (last - row).clamp(min=0)).sum(-2, keepdim=True)

        def compute_mean(hourly: Tensor, decay: float = 1.0) -> Tensor:
            return accumulate(hourly, decay) / accumulate(count, decay).clamp(min=1)

        is_seen = gather_rows(is_observed, last)
        last_present = gather_rows(present, last)
        statistics = {
            statistic.LATEST: gather_rows(value, last),
            statistic.MEAN: compute_mean(total),
            statistic.FIRST: accumulate(value * is_first),
            statistic.MINIMUM: (OFFSET - accumulate(OFFSET * is_observed - value, use_maximum=True)) * is_seen,
            statistic.MAXIMUM: (accumulate(OFFSET * is_observed + value, use_maximum=True) - OFFSET) * is_seen,
            statistic.CHANGE: gather_rows(change, last),
            statistic.VARIABILITY: compute_mean(count * change.abs(), self.decays[0]),
            statistic.LOG_COUNT: accumulate(presence).log1p(),
            statistic.LOG_GAP: last_present * gather_rows(gap, last).log1p(),
            statistic.SEEN: compute_mean(presence),
            statistic.LOG_AGE: last_present * age.log1p(),
        }
        statistics[statistic.LOG_HOUR] = statistics[statistic.SEEN] * (hour[rows] + 1).log1p()
        for timescale, decay in enumerate(self.decays):
            statistics[statistic.LONG_MEAN + timescale] = compute_mean(total, decay)
            statistics[statistic.LONG_HOURS + timescale] = accumulate(present, decay) * decay**age
            statistics[statistic.LONG_RECENCY + timescale] = last_present * decay**age
        for index in (statistic.LATEST, statistic.MEAN, statistic.LONG_MEAN):
            statistics[statistic.LATEST_SQUARED + index] = statistics[index] ** 2
        stacked = torch.stack([statistics[index] for index in range(STATISTIC_COUNT)], dim=2).flatten(0, 1)
        return pad(stacked, (0, -self.slot_count % LANES))

    def compute_normal_scores(self, slot: Tensor, value: Tensor) -> Tensor:
        upper = torch.ones_like(slot)
        for step in (16, 8, 4, 2, 1):
            upper += step * (self.quantiles[slot, upper + step - 1] < value)
        low = self.quantiles[slot, upper - 1].double()
        high = self.quantiles[slot, upper].double()
        fraction = ((value - low) / (high - low)).nan_to_num().clamp(0, 1).float()
        return self.scores[slot, upper - 1].lerp(self.scores[slot, upper], fraction)

    def forward_numba(self, batch: Batch, rows: np.ndarray | Tensor) -> Tensor:
        statistics = allocate_aligned(len(rows), STATISTIC_COUNT, self.slot_count + -self.slot_count % LANES)
        statistics[:, :, self.slot_count :] = 0
        tables = tuple(table.numpy() for table in self.select_tables(batch))
        row_offsets = batch.segment_offsets[:: batch.source_count].contiguous()
        event_arrays = tuple(column.numpy() for column in (batch.token, batch.value, row_offsets, batch.hour))
        decay_table = statistic.build_decay_table(*self.half_lives)
        inputs = (tables, event_arrays, decay_table, batch.stay_offsets, batch.build_output_index(rows).numpy())
        state = batch.get_state("statistics", STATE_SIZE, self.slot_count)
        compute_statistics(inputs, state, *np.zeros((2, self.slot_count), np.float32), statistics)
        return torch.from_numpy(statistics)


def gather_rows(hourly: Tensor, rows: Tensor) -> Tensor:
    """Gather from `hourly` (..., rows, slots) at the per-slot indices `rows` (selected rows, slots)."""
    return hourly.gather(-2, rows.expand(*hourly.shape[:-2], -1, -1))
