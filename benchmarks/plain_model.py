"""The baseline: the paper's model in standard PyTorch operations on ragged tensors, without redundant work."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from efficare.data.bins import BIN_COUNT
from efficare.models.events import compute_time_features
from efficare.models.kernels.pool import normalize_sum
from efficare.models.paper import PaperModel
from efficare.tasks.builtin import TASKS
from trainer.dataloader import Microbatch


class SourceEvents(NamedTuple):
    token: torch.Tensor
    bin_and_time: torch.Tensor
    per_hour: torch.Tensor


class BaselineInputs(NamedTuple):
    """Inputs that are precomputed outside the timed region."""

    microbatch: Microbatch
    sources: list[SourceEvents]
    last_rows: torch.Tensor


def build_baseline_inputs(microbatch: Microbatch) -> BaselineInputs:
    batch = microbatch.batch
    source_count = len(microbatch.batch.source_offsets) - 1
    lengths = batch.segment_offsets.diff()
    segment = torch.repeat_interleave(lengths)
    one_hot = nn.functional.one_hot(batch.bin.long(), BIN_COUNT + 1)[:, :BIN_COUNT]
    extras = torch.cat([one_hot, compute_time_features(batch.hour[segment // source_count].float())], dim=1)
    source_masks = [segment % source_count == source for source in range(source_count)]
    sources = [
        SourceEvents(
            batch.tokens[batch.token[source_masks[s]]], extras[source_masks[s]], lengths[s::source_count].contiguous()
        )
        for s in range(source_count)
    ]
    targets = zip(TASKS, microbatch.targets, strict=True)
    per_stay_rows = torch.cat([target.row for task, target in targets if task.timing != "hourly"])
    return BaselineInputs(microbatch, sources, per_stay_rows.unique())


def compute_running_pools(hourly: torch.Tensor, stay_offsets: np.ndarray) -> torch.Tensor:
    pools = []
    for stay in hourly.split(np.diff(stay_offsets).tolist()):
        total = stay.cumsum(0)
        hours = torch.arange(1, len(stay) + 1, device=stay.device)
        pools.append(torch.cat([stay.cummax(0).values, total / hours[:, None], normalize_sum(total)], dim=1))
    return torch.cat(pools)


def forward_baseline(model: PaperModel, inputs: BaselineInputs) -> torch.Tensor:
    batch = inputs.microbatch.batch
    layer = model.events
    pooled = []
    for source, events in enumerate(inputs.sources):
        features = torch.cat([layer.vectors.index_select(0, events.token), events.bin_and_time], dim=1)
        activation = torch.addmm(layer.bias[source], features, layer.weight[source]).relu_()
        if len(activation):
            maximum = torch.segment_reduce(activation, "max", lengths=events.per_hour, initial=0, unsafe=True)
            total = torch.segment_reduce(activation, "sum", lengths=events.per_hour, unsafe=True)
        else:
            maximum = total = activation.new_zeros(len(batch.hour), layer.channels)
        pooled += [maximum, total / events.per_hour.clamp(min=1)[:, None], normalize_sum(total)]
    demographics = model.demographics(batch.demographics).index_select(0, batch.demographics_index)
    patient = torch.cat([compute_running_pools(torch.cat(pooled, dim=1), batch.stay_offsets), demographics], dim=1)
    weight = model.heads.weight
    bias = model.heads.bias
    hourly_width = sum(task.kind.output_count for task in model.config.heads.tasks if task.timing == "hourly")
    hourly = nn.functional.linear(patient, weight[:hourly_width], bias[:hourly_width])
    per_stay = nn.functional.linear(
        patient.index_select(0, inputs.last_rows), weight[hourly_width:], bias[hourly_width:]
    )
    return torch.cat(
        [hourly, per_stay.new_zeros(len(hourly), len(bias) - hourly_width).index_copy(0, inputs.last_rows, per_stay)],
        dim=1,
    )
