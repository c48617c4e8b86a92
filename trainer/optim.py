"""One training step: the loss, gradient all-reduce, AdamW, Muon and an exponential moving average (EMA).

All parameters are views of one flat tensor, so a step takes one all-reduce and one fused AdamW kernel. Dense layers
use Muon (Jordan et al., 2024), which orthogonalizes the momentum so that a few dominant directions do not drown out
the rest. `torch.optim.Muon` computes in bfloat16, which is slow on most CPUs, so it is reimplemented in float32.

`benchmarks.gpu` imports this module, so it must not need the full install.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.optim.adamw import adamw

from efficare.distributed import ProcessGroup
from efficare.models.base import Network
from efficare.models.heads import EnsembleOutputs
from efficare.models.recipe import Recipe
from efficare.tasks.base import Task
from efficare.tasks.types.base import LossOptions
from trainer.dataloader import LossTarget, Microbatch

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Map every singular value to about 1. Iterating on the rows × rows Gram matrix is cheaper for a wide matrix."""
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), device=gram.device)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        factor = torch.addmm(constant * identity + linear * gram, gram, gram, alpha=quadratic)
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix


def get_flat_slice(parameter: torch.Tensor) -> slice:
    return slice(int(parameter.storage_offset()), int(parameter.storage_offset()) + parameter.numel())


class Optimizer:
    """Moves the network to this rank's device and keeps its weights identical on all ranks."""

    def __init__(self, network: Network, recipe: Recipe, learning_rate: float, process_group: ProcessGroup) -> None:
        device = process_group.device
        self.network = network.to(device)
        self.recipe = recipe
        self.learning_rate = learning_rate
        self.process_group = process_group
        self.parameters = list(network.parameters())
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters)
        # The flat gradient followed by the loss, so that one all-reduce sums both.
        self.reduce_buffer = torch.zeros(len(self.weights) + 1, device=device)
        self.adam_state = {
            "exp_avg": torch.zeros_like(self.weights),
            "exp_avg_sq": torch.zeros_like(self.weights),
            "step": torch.zeros((), device=device),
        }
        self.muon_momentum = torch.zeros_like(self.weights)
        self.ema_weights = self.weights.clone()
        self.frozen_slices: list[slice] = []
        self.run_update: Callable[[], None] = self.apply_update
        """Runs `apply_update`. A GPU step replaces it with a CUDA graph."""
        self.step_count = 0
        self.loss_sum = torch.zeros((), device=device)
        self.executor = ThreadPoolExecutor(initializer=torch.set_num_threads, initargs=(1,))
        self.wait_for_all_reduce: Callable[[], object] | None = None

    def start_step(self, write_gradient: Callable[[], None]) -> None:
        """Call `write_gradient`, which fills `reduce_buffer`, and start the all-reduce.

        The update is deferred to `finish_step`, so that the caller loads the next batch during the all-reduce.
        """
        self.finish_step()
        write_gradient()
        self.wait_for_all_reduce = self.process_group.all_reduce_async(self.reduce_buffer)

    def write_gradient(self, closures: Sequence[Callable[[], torch.Tensor]]) -> None:
        """Sum the gradients of the closures' losses into `reduce_buffer`, on one thread per closure."""
        futures = [self.executor.submit(self.compute_gradient, closure) for closure in closures[1:]]
        self.reduce_buffer[:] = self.compute_gradient(closures[0]) if closures else 0
        for future in futures:
            self.reduce_buffer += future.result()

    def compute_gradient(self, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return the flat gradient followed by the loss."""
        loss = closure()
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([tensor.reshape(-1) for tensor in (*gradients, loss.detach())])

    def finish_step(self) -> None:
        """Apply the pending update, if any, and add its global loss to `loss_sum`."""
        if self.wait_for_all_reduce:
            self.wait_for_all_reduce()
            self.wait_for_all_reduce = None
            self.run_update()
            self.step_count += 1

    def apply_update(self) -> None:
        self.apply_muon()
        self.apply_adamw()
        self.restore_frozen_weights()
        self.update_ema()
        self.loss_sum += self.reduce_buffer[-1]

    def freeze_parameters(self, parameters: Sequence[torch.Tensor]) -> None:
        """Fix `parameters` at their moving average, so that training and validation use the same values."""
        self.frozen_slices = list(map(get_flat_slice, parameters))
        self.restore_frozen_weights()

    def restore_frozen_weights(self) -> None:
        for frozen in self.frozen_slices:
            self.weights[frozen] = self.ema_weights[frozen]

    def apply_muon(self) -> None:
        """Update the dense layers and zero their gradients, so that AdamW applies only weight decay to them."""
        learning_rate = self.learning_rate * self.recipe.muon_lr_multiplier
        for matrix in self.network.muon_parameters:
            if (flat_slice := get_flat_slice(matrix)) in self.frozen_slices:
                continue
            flat_tensors = (self.weights, self.reduce_buffer, self.muon_momentum)
            weight, gradient, momentum = (flat[flat_slice].view_as(matrix) for flat in flat_tensors)
            momentum.mul_(MUON_MOMENTUM).add_(gradient)
            weight.sub_(orthogonalize_matrix(gradient.add(momentum, alpha=MUON_MOMENTUM)), alpha=learning_rate)
            gradient.zero_()

    def apply_adamw(self) -> None:
        """Call the functional AdamW, because `torch.optim.AdamW` imports the compiler, which takes seconds."""
        adamw(
            params=[self.weights],
            grads=[self.reduce_buffer[:-1]],
            exp_avgs=[self.adam_state["exp_avg"]],
            exp_avg_sqs=[self.adam_state["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[self.adam_state["step"]],
            lr=self.learning_rate * self.recipe.adam_lr_multiplier,
            weight_decay=self.recipe.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            capturable=self.weights.is_cuda,
        )

    def update_ema(self) -> None:
        # The step count is read on the device, since a CUDA graph would freeze a Python number.
        previous_steps, warmup_steps = self.adam_state["step"] - 1, self.recipe.ema_warmup_steps
        max_decay = (
            previous_steps / (previous_steps + warmup_steps) if warmup_steps else torch.ones_like(previous_steps)
        )
        self.ema_weights.lerp_(self.weights, 1 - max_decay.clamp(max=self.recipe.ema_decay))

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        training_weights = self.weights.clone()
        self.weights.copy_(self.ema_weights)
        yield
        self.weights.copy_(training_weights)

    def get_state_tensors(self) -> dict[str, torch.Tensor]:
        """Return the live state, keyed by tensor name in the checkpoint."""
        return {"weights": self.weights, "averaged": self.ema_weights, "momentum": self.muon_momentum} | self.adam_state

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.get_state_tensors().items()}

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.get_state_tensors().items():
            tensor.copy_(tensors[name])
        self.step_count = int(tensors["step"])


@dataclass(frozen=True)
class MultitaskLoss:
    """The weighted sum of the tasks' losses, averaged over ensemble members."""

    network: Network
    tasks: Sequence[Task]
    recipe: Recipe
    positive_weight: torch.Tensor
    """Weight of the positive class, for each output."""

    def __call__(self, microbatch: Microbatch) -> torch.Tensor:
        microbatch = microbatch.to(self.positive_weight.device)
        ensemble = self.network.forward_ensemble(microbatch.batch, microbatch.output_counts)
        return self.sum_task_losses(ensemble, microbatch.targets)

    def sum_task_losses(self, ensemble: EnsembleOutputs, targets: Sequence[LossTarget]) -> torch.Tensor:
        terms = []
        outputs = ensemble.outputs  # rows × ensemble members × outputs
        for task, (row, target, weight) in zip(self.tasks, targets, strict=True):
            columns = self.network.config.heads.get_columns(task)
            task_outputs = outputs[:, :, columns].index_select(0, ensemble.output_index[row])
            positive_weight = self.positive_weight[columns] if self.recipe.balance_classes else None
            losses = task.kind.compute_losses(
                task_outputs, target, LossOptions(positive_weight, self.recipe.hours_weight)
            )
            terms.append(losses @ weight * self.recipe.get_task_weight(task))
        return torch.stack(terms).sum() / outputs.shape[1]


def train_step(optimizer: Optimizer, loss: MultitaskLoss, microbatches: Sequence[Microbatch]) -> None:
    """Run forward and backward passes on this rank's microbatches, which may be none, and start the all-reduce."""
    seeded = [*microbatches[:1], *map(attach_generator, microbatches[1:])]
    optimizer.start_step(partial(optimizer.write_gradient, [partial(loss, microbatch) for microbatch in seeded]))


def attach_generator(microbatch: Microbatch) -> Microbatch:
    """Seed a separate generator for a worker thread, so that dropout does not depend on thread scheduling."""
    generator = torch.Generator().manual_seed(int(torch.randint(1 << 62, ())))
    return microbatch._replace(batch=replace(microbatch.batch, generator=generator))
