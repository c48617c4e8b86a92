"""Integrated gradients for one prediction, with Captum.

An event's embedding enters the model linearly, so scaling one scalar gate per event from 0 to 1 gives the same
integral as scaling the embeddings, without storing a vector per event. In the baseline all gates are 0: the events
are still present, but their embeddings are zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT, Batch, BatchStart, collate_stays
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN
from efficare.models.registry import get_model_entry
from efficare.tasks.base import TaskSpec
from efficare.tasks.builtin import PHENOTYPING
from efficare.utils.errors import require


class AttributionTarget(NamedTuple):
    """One column of a model's predictions."""

    task: TaskSpec
    class_index: int = 0

    @property
    def column(self) -> str:
        return self.task.columns[self.class_index]


def select_target(bundle: Bundle, task: str | None, phenotype: str | None = None) -> AttributionTarget:
    """Parse `task` as NAME or NAME/CLASS. CLASS is a class name, a unique substring of one, or a 1-based index."""
    selector = f"{PHENOTYPING.name}/{phenotype}" if phenotype else task or bundle.tasks[0].name
    name, _, requested_class = selector.partition("/")
    names = [task.name for task in bundle.tasks]
    require(name in names, f"the model has no task {name}; choose one of {', '.join(names)}")
    spec = bundle.heads.get_task(name)
    require(spec.kind.class_names or not requested_class, f"the task {name} has no classes; pass its name alone")
    if not spec.kind.class_names or not (task or phenotype):
        return AttributionTarget(spec)
    class_names = [class_name.lower() for class_name in spec.kind.class_names]
    requested_class = requested_class.strip().lower()
    matches = [index for index, class_name in enumerate(class_names) if requested_class == class_name]
    matches = matches or [index for index in range(len(class_names)) if requested_class == str(index + 1)]
    matches = matches or [index for index, class_name in enumerate(class_names) if requested_class in class_name]
    flag = "--phenotype" if phenotype else f"--task {name}/CLASS"
    require(len(matches) == 1, f"{flag} must name one of: {'; '.join(spec.kind.class_names)}")
    return AttributionTarget(spec, matches[0])


def select_stays(
    table: pa.Table, stay_ids: Sequence[object], hour: int | None, task: TaskSpec
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the selected row indices, their hours, and the count of stays that end too early. No ids selects all."""
    is_selected = np.ones(len(table), bool)
    if len(stay_ids):
        requested_ids = pa.array([str(stay).strip() for stay in stay_ids])
        dataset_ids = table["stay_id"].cast(pa.string())
        first_missing = pc.index(pc.is_in(requested_ids, dataset_ids.combine_chunks()), False).as_py() + 1
        require(not first_missing, f"requested stay number {first_missing} is not in the dataset; check its stay_id")
        is_selected = pc.is_in(dataset_ids, requested_ids).to_numpy()
    whole_hours = Stays.from_table(table).whole_hours
    require(hour is None or hour >= 1, "the hour must be at least 1")
    hour = hour or task.explained_at
    hours = whole_hours if hour is None else np.full(len(table), hour)
    (rows,) = np.nonzero(is_selected & (hours >= 1) & (hours <= whole_hours))
    require(len(rows), f"no selected stay lasts until hour {hour or 1}; pass an earlier --hour")
    return rows, hours[rows], int(is_selected.sum()) - len(rows)


DEMOGRAPHIC_NAMES = ("age", "sex", "weight", "height")
# On a non-smooth path the midpoint rule is more accurate than Gauss–Legendre, whose nodes Captum recomputes per stay.
INTEGRATION_METHOD = "riemann_middle"
RELATIVE_TOLERANCE = 0.05
ABSOLUTE_TOLERANCE = 0.02
# The step count increases until the completeness error is within this fraction of the tolerance.
TOLERANCE_MARGIN = 0.5
EVENT_BATCH_SIZE = 1_000_000
EVENTS_PER_HOUR = 200


class Attribution(NamedTuple):
    event_indices: np.ndarray
    """The indices of the events that the prediction read."""
    event_attributions: np.ndarray
    demographic_attributions: np.ndarray
    demographics: np.ndarray
    """The demographic inputs of the model at the explained hour."""
    logit: float
    baseline_logit: float
    steps: int

    @property
    def completeness_error(self) -> float:
        total = float(self.event_attributions.sum() + self.demographic_attributions.sum())
        return total - (self.logit - self.baseline_logit)

    def is_complete(self, margin: float = 1.0) -> bool:
        tolerance = max(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(self.logit - self.baseline_logit))
        return abs(self.completeness_error) <= margin * tolerance


@dataclass(frozen=True)
class Explainer:
    bundle: Bundle
    target: AttributionTarget

    def explain(
        self,
        demographics: np.ndarray,
        events: EncodedEvents,
        hour: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> Attribution:
        """Attribute the calibrated logit, or the regression output, at `hour`, given the stay's initial `demographics`.

        `on_progress` receives the completed fraction. Any attempt may be the last, so each covers half of the rest.
        """
        from captum.attr import IntegratedGradients  # slow to import

        event_indices = events.get_visible_indices(hour)
        event_indices = event_indices[events.token[event_indices] != UNKNOWN]
        input_events = events.take(event_indices).backdate_corrections()
        gated = GatedForward(self.bundle, self.target, demographics, input_events, hour)
        batch_size = max(1, EVENT_BATCH_SIZE // (len(event_indices) + EVENTS_PER_HOUR * hour))
        attempt = steps = completed_steps = 0

        def forward(gate_roots: torch.Tensor) -> torch.Tensor:
            nonlocal completed_steps
            on_progress(1 - 0.5**attempt * (2 - completed_steps / steps))
            completed_steps += len(gate_roots)
            return gated.compute_outputs(gate_roots)

        for steps in get_model_entry(self.bundle.network.config.preset).integration_steps:
            attempt += 1
            completed_steps = 0
            attributions = IntegratedGradients(forward).attribute(
                gated.open_gates, n_steps=steps, method=INTEGRATION_METHOD, internal_batch_size=batch_size
            )
            by_demographic, by_event = np.split(attributions[0].detach().double().numpy(), [len(DEMOGRAPHIC_NAMES)])
            logit, baseline = gated.endpoint_outputs
            inputs = gated.last_demographics
            attribution = Attribution(event_indices, by_event, by_demographic, inputs, logit, baseline, steps)
            if attribution.is_complete(TOLERANCE_MARGIN):
                break
        return attribution


@dataclass
class GatedForward:
    """One stay's output as a function of its gates: one for each of DEMOGRAPHIC_NAMES, then one for each event."""

    bundle: Bundle
    target: AttributionTarget
    demographics: np.ndarray
    events: EncodedEvents
    hour: int
    batch: Batch | None = None
    endpoint_outputs: tuple[float, ...] = ()
    """The outputs with all gates at 1 and with all gates at 0."""

    @property
    def open_gates(self) -> torch.Tensor:
        return torch.ones(1, len(DEMOGRAPHIC_NAMES) + len(self.events.hour))

    def get_tiled_batch(self, count: int) -> Batch:
        """Return a batch of `count` copies of the stay. It is cached, since most passes have the same size."""
        if self.batch is None or len(self.batch.stay_offsets) - 1 != count:
            start = BatchStart.from_demographics(np.tile(self.demographics, (count, 1)))
            self.batch = collate_stays(start, [self.events] * count, self.bundle.vocabulary, np.full(count, self.hour))
        return self.batch

    @property
    def last_demographics(self) -> np.ndarray:
        return (self.batch or self.get_tiled_batch(1)).demographics[-1].numpy()

    def compute_outputs(self, gate_roots: torch.Tensor) -> torch.Tensor:
        """Return one output per row of `gate_roots`, which is steps × gates and holds the square roots of the gates.

        The square roots in the pooling make the path steep near zero. Squaring concentrates the steps there.
        """
        # Compute both endpoints with the first steps: a separate pass would cost a sixth of the total time.
        endpoints = [] if self.endpoint_outputs else [self.open_gates, 0 * self.open_gates]
        gates = torch.cat([gate_roots.float(), *endpoints]) ** 2
        batch = self.get_tiled_batch(len(gates))
        demographic_gates, event_gates = gates.tensor_split([len(DEMOGRAPHIC_NAMES)], dim=1)
        pairs = batch.demographics.view(len(gates), -1, len(DEMOGRAPHIC_NAMES), 2)
        demographics = pairs * demographic_gates[:, None, :, None]
        assert batch.source_index is not None
        gate = event_gates.index_select(1, torch.from_numpy(batch.source_index[: event_gates.shape[1]])).flatten()
        gated = replace(batch, gate=gate, demographics=demographics.view(-1, DEMOGRAPHIC_FEATURE_COUNT))

        task, class_index = self.target
        columns = self.bundle.heads.get_columns(task)
        output_counts = np.zeros((len(gates), self.hour), np.int64)
        output_counts[:, -1] = columns.stop
        raw = self.bundle.network(gated, output_counts.ravel())[self.hour - 1 :: self.hour, columns]
        calibration = self.bundle.calibration
        calibrated = raw * torch.tensor(calibration.slope[columns]) + torch.tensor(calibration.intercept[columns])
        outputs = task.kind.get_attribution_target(calibrated, class_index)
        if endpoints:
            self.endpoint_outputs = tuple(outputs[-2:].tolist())
        return outputs[: len(gate_roots)]
