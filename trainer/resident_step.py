"""The GPU training step: device-resident events, static shapes and CUDA graphs.

A step is a millisecond or two of GPU work, and launching its hundreds of kernels from Python takes ten times as long.
So the host uploads an epoch's indices at once, padded to fixed sizes, and each step replays two graphs: one for the
gradient and one for the update. The all-reduce runs between them, so it works with any launcher.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from efficare.data.store import DeviceEventStore, EventStore, InputDropout
from trainer.dataloader import EpochPlan, LossTarget, Microbatch
from trainer.optim import MultitaskLoss, Optimizer
lazy from efficare.utils.console import log_info

# Sizes exceed the largest step's by this factor, so that later epochs rarely need a new graph.
CAPACITY_MARGIN = 1.15
# Atomic additions in another order change the low-order bits of a gradient.
TOLERANCE = 1e-3


class GraphedFunction:
    """Runs `function`, whose only effect is to update `state` in place, as a CUDA graph.

    The first call compares a replay with an eager run. If capture or the comparison fails, all calls run eagerly.
    """

    def __init__(self, function: Callable[[], None], state: Sequence[Tensor], title: str) -> None:
        self.function = function
        self.state = list(state)
        self.title = title
        self.run: Callable[[], None] = self.capture_and_check if state[0].is_cuda else function

    def __call__(self) -> None:
        self.run()

    @property
    def is_graphed(self) -> bool:
        return self.run not in (self.function, self.capture_and_check)

    def capture_and_check(self) -> None:
        generator = get_default_generator(self.state[0].device)
        initial, initial_seed = [tensor.clone() for tensor in self.state], generator.get_state()
        self.function()  # This also compiles the kernels, which capture does not allow.
        expected, expected_seed = [tensor.clone() for tensor in self.state], generator.get_state()
        try:
            replay = capture_graph(self.function)
            torch._foreach_copy_(self.state, initial)
            generator.set_state(initial_seed)
            replay()
            for actual_values, expected_values in zip(self.state, expected, strict=True):
                scale = expected_values.abs().max().item()
                torch.testing.assert_close(actual_values, expected_values, rtol=TOLERANCE, atol=TOLERANCE * scale)
            self.run = replay
        except (RuntimeError, AssertionError) as error:
            log_info(f"The {self.title} runs eagerly, since its CUDA graph failed ({str(error).splitlines()[0]}).")
            self.run = self.function
        torch._foreach_copy_(self.state, expected)
        generator.set_state(expected_seed)


def get_default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # Horovod's and NCCL's background threads call CUDA too, which must not invalidate the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return graph.replay


def pad_by_step(values: np.ndarray, offsets: np.ndarray, size: int, padding: float) -> np.ndarray:
    """Split `values` at `offsets`, and return shape (steps, size, ...)."""
    padded = np.full((len(offsets) - 1, size, *values.shape[1:]), padding, values.dtype)
    padded[np.arange(size) < np.diff(offsets)[:, None]] = values
    return padded


class ResidentStep:
    def __init__(
        self, optimizer: Optimizer, loss: MultitaskLoss, store: EventStore, resident: DeviceEventStore
    ) -> None:
        self.optimizer = optimizer
        self.loss = loss
        self.store = store
        self.resident = resident
        self.sizes: list[int] = []
        """The padded counts of a step's stays, rows, events, selected rows, and samples of each task."""
        self.inputs: list[Tensor] = []
        """The current step's stay indices, selected rows, and the fields of each task's `LossTarget`."""
        update_state = [*optimizer.get_state_tensors().values(), optimizer.reduce_buffer, optimizer.loss_sum]
        optimizer.run_update = GraphedFunction(optimizer.apply_update, update_state, "optimizer")

    def upload_plan(self, plan: EpochPlan) -> list[Tensor]:
        """Return `inputs` for all steps, with a leading step axis. If a step exceeds `sizes`, increase them."""
        row_offsets = plan.stay_offsets[plan.step_offsets]
        event_offsets = np.cumsum(np.append(0, self.store.event_counts[plan.stay_indices]))[plan.step_offsets]
        row_lists = [np.flatnonzero(plan.output_counts), *(row for row, _, _ in plan.targets)]
        list_offsets = [rows.searchsorted(row_offsets) for rows in row_lists]
        # Each size has room for at least one padding entry.
        required = [
            1 + int(np.diff(offsets).max())
            for offsets in (plan.step_offsets, row_offsets, event_offsets, *list_offsets)
        ]
        if not self.sizes or np.greater(required, self.sizes).any():
            self.sizes = np.maximum(np.multiply(required, CAPACITY_MARGIN), self.sizes or 0).astype(int).tolist()
            self.inputs = []
        stay_count, row_count, _, *list_sizes = self.sizes
        arrays = [pad_by_step(plan.stay_indices, plan.step_offsets, stay_count, self.resident.padding_stay)]
        extra_columns = [(), *(target[1:] for target in plan.targets)]
        for rows, columns, offsets, size in zip(row_lists, extra_columns, list_offsets, list_sizes, strict=True):
            step_rows = rows - np.repeat(row_offsets[:-1], np.diff(offsets))
            arrays += [pad_by_step(step_rows, offsets, size, row_count - 1)]
            arrays += [pad_by_step(column, offsets, size, 0) for column in columns]
        return [torch.from_numpy(array).to(self.resident.tokens.device) for array in arrays]

    def compute_loss(self, dropout: InputDropout) -> Tensor:
        stay_indices, selected_rows, *target_fields = self.inputs
        _, row_count, event_count, *_ = self.sizes
        batch = self.resident.select_batch(stay_indices, row_count, event_count, dropout)
        targets = [LossTarget(*fields) for fields in batched(target_fields, len(LossTarget._fields), strict=True)]
        output_counts = np.full(row_count, self.loss.network.config.heads.training_width)
        return self.loss(Microbatch(replace(batch, selected_rows=selected_rows), targets, output_counts))

    def run_steps(self, plan: EpochPlan) -> Iterator[None]:
        """Start each step of the epoch, and yield after each."""
        epoch_inputs = self.upload_plan(plan)
        if not self.inputs:
            self.inputs = [tensor[0].clone() for tensor in epoch_inputs]
            write_gradient = partial(self.optimizer.write_gradient, [partial(self.compute_loss, plan.dropout)])
            self.write_gradient = GraphedFunction(write_gradient, [self.optimizer.reduce_buffer], "training step")
        for step_inputs in zip(*epoch_inputs, strict=True):
            torch._foreach_copy_(self.inputs, list(step_inputs))
            self.optimizer.start_step(self.write_gradient)
            yield
