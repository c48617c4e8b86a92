"""`python -m benchmarks.explain`: compares gate attribution with Captum on event embeddings, at equal path points."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro
from torch.nn.functional import gelu, one_hot

from efficare.artifacts.bundle import Bundle, load_bundle
from efficare.data.bins import BIN_COUNT
from efficare.data.collate import Batch, collate_stays, encode_demographics
from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.inference.attribution.gradients import INTEGRATION_METHOD, AttributionTarget, Explainer
from efficare.inference.context import InferenceContext
from efficare.models.default import DefaultModel
from efficare.models.events import EventLayer, compute_time_features
from efficare.models.kernels.pool import normalize_sum
from efficare.models.paper import PaperModel
from efficare.tasks.builtin import MORTALITY, MORTALITY_HOUR
from tests.support.reference_attribution import QuadraticPathIntegratedGradients

# The baseline's fastest batch size: its embeddings fit in the CPU cache. It divides every step count.
STEP_BATCH_SIZE = 4
MAX_RELATIVE_DIFFERENCE = 0.001


def compute_final_pools(layer: EventLayer, batch: Batch, embeddings: list[torch.Tensor]) -> torch.Tensor:
    """Pool each source's (steps, events, 114) embeddings up to the last hour, vectorized and without redundant work."""
    hourly = []
    decay = layer.exponential_decay.decay[: layer.channels]
    for source, source_embeddings in enumerate(embeddings):
        counts = batch.segment_offsets.diff()[source :: batch.source_count].contiguous()
        activation = (source_embeddings @ layer.weight[source] + layer.bias[source]).relu()
        hour = torch.repeat_interleave(counts)
        zeros = activation.new_zeros(len(source_embeddings), len(counts), layer.channels)
        maximum = zeros.scatter_reduce(1, hour[:, None].expand_as(activation), activation, "amax")
        total = zeros.index_add(1, hour, activation)
        hourly += [maximum, total / counts.clamp(min=1)[:, None], normalize_sum(total)]
    weight = (decay ** batch.hour.flip(0)[:, None]).repeat(1, len(hourly))
    hours = torch.cat(hourly, dim=2) * weight
    return torch.cat([hours.amax(1), hours.sum(1) / weight.sum(0), normalize_sum(hours.sum(1))], dim=1)


def attribute_embeddings(bundle: Bundle, stay: Stays, events: EncodedEvents, step_count: int) -> np.ndarray:
    """Return Captum's attributions in event order. The default model's feature slots use the product's code."""
    model = bundle.network
    column = bundle.heads.get_columns(MORTALITY).start
    hours = np.full(STEP_BATCH_SIZE, MORTALITY_HOUR)
    batch = collate_stays(stay, [events], bundle.vocabulary, hours[:1])
    repeated_batch = collate_stays(stay.take(0 * hours), [events] * STEP_BATCH_SIZE, bundle.vocabulary, hours)
    row, source = np.divmod(batch.get_event_segments().numpy(), batch.source_count)
    parts = [model.events.vectors[batch.tokens[batch.token]], one_hot(batch.bin.long(), BIN_COUNT + 1)[:, :BIN_COUNT]]
    embedded = torch.cat([*parts, compute_time_features(batch.hour[row].float())], dim=1)
    source_indices = [np.flatnonzero(source == source_id) for source_id in range(batch.source_count)]

    def compute_logit(demographics: torch.Tensor, gates: torch.Tensor, *embeddings: torch.Tensor) -> torch.Tensor:
        pools = compute_final_pools(model.events, batch, list(embeddings))
        if isinstance(model, PaperModel):
            return model.heads(torch.cat([pools, model.demographics(demographics)], dim=1))[:, column] + 0 * gates[:, 0]
        assert isinstance(model, DefaultModel)
        gated_batch = replace(repeated_batch, gate=gates.flatten())
        slots = model.encode_slots(gated_batch, torch.from_numpy(gated_batch.stay_offsets[1:] - 1), "torch").flatten(1)
        config = model.config
        hour_encoding = model.encode_hour(batch.hour[-1:]).expand(len(demographics), -1)
        inputs = torch.cat(
            [slots, config.pooled_scale * model.pooled(pools), config.demographics_scale * demographics, hour_encoding],
            1,
        )
        return model.heads(gelu(model.hidden(inputs)) / config.members)[:, column]

    inputs = (
        batch.demographics[-1:],
        torch.ones(1, len(embedded)),
        *(embedded[None, indices] for indices in source_indices),
    )
    _, gate_attributions, *embedding_attributions = (
        part[0].detach().numpy()
        for part in QuadraticPathIntegratedGradients(compute_logit).attribute(
            inputs, n_steps=step_count, method=INTEGRATION_METHOD, internal_batch_size=STEP_BATCH_SIZE
        )
    )
    gate_attributions[np.concatenate(source_indices)] += np.concatenate(embedding_attributions).sum(axis=1)
    assert batch.source_index is not None
    return bundle.calibration.slope[column] * gate_attributions[np.argsort(batch.source_index)]


def main(model: str, dataset: Path, stays: int = 40) -> None:
    """Time both methods on one thread. The baseline reuses the step count that the product has to search for."""
    bundle = load_bundle(model)
    bundle.network.requires_grad_(False)
    torch.set_num_threads(1)
    context = InferenceContext(model, bundle, Dataset(dataset), "test")
    context = context.select_rows(np.flatnonzero(context.stays.mortality_sample)[: stays + 1])
    seconds = []
    differences = []
    for chunk, events in list(context.map(lambda *group: group)):
        for stay, (demographics, stay_events) in enumerate(
            zip(encode_demographics(chunk.age, chunk.female), events, strict=True)
        ):
            started = time.perf_counter()
            explanation = Explainer(bundle, AttributionTarget(MORTALITY)).explain(
                demographics, stay_events, MORTALITY_HOUR
            )
            baseline_started = time.perf_counter()
            baseline_attributions = attribute_embeddings(
                bundle, chunk.take(slice(stay, stay + 1)), stay_events, explanation.steps
            )
            seconds.append([baseline_started - started, time.perf_counter() - baseline_started])
            differences.append(
                np.abs(explanation.event_attributions - baseline_attributions).sum()
                / np.abs(baseline_attributions).sum()
            )
    assert max(differences) < MAX_RELATIVE_DIFFERENCE, "the two methods must compute the same attributions"
    gate_milliseconds, embedding_milliseconds = 1000 * np.mean(
        seconds[1:], axis=0
    )  # The first stay includes kernel loading.
    speedup = embedding_milliseconds / gate_milliseconds
    print(f"gates: {gate_milliseconds:.1f} ms per stay; embeddings: {embedding_milliseconds:.1f} ms, {speedup:.1f}×")
    print(f"Relative L1 attribution difference: median {np.median(differences):.3%}, maximum {max(differences):.3%}")


if __name__ == "__main__":
    tyro.cli(main)
