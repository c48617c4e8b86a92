"""The GPU step's static shapes, checked without a GPU against the host's step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from efficare.data.store import DeviceEventStore, InputDropout
from efficare.distributed import SINGLE_PROCESS
from efficare.tasks.builtin import LENGTH_OF_STAY, TASKS
from efficare.tasks.custom import LabelledTask
from efficare.tasks.types import Multiclass, Regression
from tests.support.loaders import make_dataloader, make_loss, make_store
from tests.support.stays import make_tiny_network, make_tiny_stays, make_tiny_vocabulary
from trainer import resident_step
from trainer.optim import Optimizer, train_step
from trainer.resident_step import GraphedFunction, ResidentStep

HOURS = [60, 7, 90, 2, 50, 1, 30]
CPU = torch.device("cpu")


def make_tasks_of_every_kind():
    stay, hour, remaining = LENGTH_OF_STAY.get_samples(make_tiny_stays(HOURS)[0])
    common = {"title": "", "timing": "hourly", "stay": stay, "sample_hour": hour}
    return [
        *TASKS,
        LabelledTask(name="class", kind=Multiclass(("a", "b", "c")), label=hour % 3, **common),
        LabelledTask(name="number", kind=Regression(20, 10), label=remaining, **common),
    ]


def make_training_parts(preset):
    tasks = make_tasks_of_every_kind()
    network = make_tiny_network(preset, tasks=tasks)  # Eval mode, since dropout masks depend on the shapes.
    loss = make_loss(network, tasks, 3.0)
    optimizer = Optimizer(network, loss.recipe, 0.001, SINGLE_PROCESS)
    dataloader = make_dataloader(loss, make_store(*make_tiny_stays(HOURS), make_tiny_vocabulary()), 3)
    store = dataloader.events.store
    return dataloader, ResidentStep(optimizer, loss, store, DeviceEventStore(store, CPU))


def test_padded_steps_match_host_steps(preset):
    dataloader, padded = make_training_parts(preset)
    _, host = make_training_parts(preset)
    padded.loss.network.backend = "torch"
    for epoch in (1, 2):
        plan = replace(dataloader.plan_epoch(epoch), dropout=InputDropout())
        for _, microbatches in zip(padded.run_steps(plan), dataloader.load_steps(plan), strict=True):
            train_step(host.optimizer, host.loss, microbatches)
            torch.testing.assert_close(
                padded.optimizer.reduce_buffer, host.optimizer.reduce_buffer, atol=2e-4, rtol=1e-3
            )
            for step in (padded, host):
                step.optimizer.finish_step()
            # Adam amplifies rounding errors in gradients near zero, so each step starts from equal weights.
            padded.optimizer.load_state_dict(host.optimizer.state_dict())


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation, [getattr(argument, "shape", None) for argument in args]))
        return operation(*args, **(kwargs or {}))


def test_every_step_runs_the_same_operations_on_the_same_shapes(preset):
    dataloader, step = make_training_parts(preset)
    step.loss.network.train().backend = "torch"
    steps = step.run_steps(dataloader.plan_epoch(1))
    next(steps)
    recordings = []
    for _ in range(2):
        with OperationRecorder() as recorder:
            next(steps)
        recordings.append(recorder.calls)
    assert recordings[0] == recordings[1]
    # `lift_fresh` wraps a host array, whose copy to a GPU a graph cannot capture.
    assert not [operation for operation, shapes in recordings[0] if "lift_fresh" in str(operation) and shapes[0]]


def test_step_reads_no_tensor_values(preset):
    """Fake tensors have no data, so any operation that would synchronize with a GPU raises."""
    dataloader, step = make_training_parts(preset)
    step.loss.network.train().backend = "torch"
    next(step.run_steps(dataloader.plan_epoch(1)))
    weights = step.optimizer.weights.clone()
    with FakeTensorMode(allow_non_fake_inputs=True):
        step.write_gradient()
        step.optimizer.apply_update()
    assert torch.equal(weights, step.optimizer.weights)


def test_device_dropout_has_configured_rate():
    store = make_store(*make_tiny_stays([700, 700, 700]), make_tiny_vocabulary())
    torch.manual_seed(0)
    sizes = (2101, int(store.event_counts.sum()) + 1)
    batch = DeviceEventStore(store, CPU).select_batch(torch.arange(3), *sizes, InputDropout(0.15, 0.1))
    complete = store.select_batch(np.arange(3))
    assert batch.segment_offsets[-1] / len(complete.token) == pytest.approx(0.85 * 0.9, abs=0.03)
    kept, stored = (
        set(
            zip(
                events.get_event_segments().tolist(),
                events.tokens[events.token].tolist(),
                events.bin.tolist(),
                strict=True,
            )
        )
        for events in (batch, complete)
    )
    assert {event for event in kept if event[0] < 3 * 2101} < stored


def raise_capture_error(_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(lambda function: function, None), (raise_capture_error, "not permitted"), (lambda _: lambda: None, "not close")],
)
def test_failed_graph_falls_back_to_eager_results(capture, reason, monkeypatch, capsys):
    monkeypatch.setattr(resident_step, "capture_graph", capture)
    torch.manual_seed(0)
    expected = torch.rand(5) + torch.rand(5)
    torch.manual_seed(0)
    total = torch.zeros(5)
    graphed = GraphedFunction(lambda: total.add_(torch.rand(5)), [total], "step")
    graphed.capture_and_check()
    graphed()
    assert torch.equal(total, expected)
    output = capsys.readouterr().out
    assert reason in output if reason else not output
