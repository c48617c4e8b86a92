"""The training loop. Every rank runs it; only the main process writes and logs."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from efficare.distributed import ProcessGroup
from efficare.evaluation.primary_metrics import format_metric
from efficare.models.base import Network
from efficare.utils.console import log_info, track_progress
from efficare.utils.errors import require
from trainer.checkpoint import Checkpointer, TrainingState
from trainer.dataloader import DataLoader, EpochPlan
from trainer.optim import MultitaskLoss, Optimizer, train_step
from trainer.resident_step import ResidentStep
from trainer.validator import Scores, Validator

# Reading the loss synchronizes with the device, so it is checked only once in this many steps.
LOSS_CHECK_INTERVAL = 100


@dataclass(kw_only=True)
class Trainer:
    network: Network
    loss: MultitaskLoss
    dataloader: DataLoader
    optimizer: Optimizer
    validator: Validator
    checkpointer: Checkpointer
    log_history: Callable[[list[dict[str, Any]]], None]
    process_group: ProcessGroup
    max_epochs: int
    patience: int
    state: TrainingState
    resident_step: ResidentStep | None = None

    def fit(self) -> None:
        """Train until `max_epochs` or early stopping, and load the best epoch's weights into the network."""
        state, optimizer, group = self.state, self.optimizer, self.process_group
        if state.history:
            optimizer.load_state_dict(state.tensors)
        if group.is_main_process:
            sizes = f"{len(optimizer.weights):,} parameters on {len(self.dataloader.stays):,} stays"
            log_info(f"Training {sizes}, on {group.size} × {group.device.type}")
        while not self.is_finished():
            start_time = time.perf_counter()
            mean_loss = self.train_epoch(len(state.history) + 1)
            record_epoch = partial(self.record_epoch, mean_loss, self.validate_ema_weights(), start_time)
            state.history, state.best_epoch = group.run_on_main_process(record_epoch)
        self.compare_rank_weights()
        optimizer.weights.copy_(group.run_on_main_process(lambda: state.tensors["best"]))

    def is_finished(self) -> bool:
        epoch_count = len(self.state.history)
        return epoch_count >= self.max_epochs or 0 < self.patience <= epoch_count - self.state.best_epoch

    def train_epoch(self, epoch: int) -> float:
        """Train for one epoch and return the mean loss per step."""
        plan = self.dataloader.plan_epoch(epoch)
        step_count = len(plan.step_offsets) - 1
        self.update_frozen_layers(epoch, step_count)
        torch.manual_seed(plan.dropout.seed + self.process_group.rank)
        self.network.train()
        loss_sum = self.optimizer.loss_sum.zero_()
        with track_progress(f"Epoch {epoch}", step_count, self.process_group.is_main_process) as update_progress:
            for step, _ in enumerate(self.run_steps(plan), 1):
                if step % LOSS_CHECK_INTERVAL == 0 or step == step_count:
                    self.optimizer.finish_step()
                    is_finite = math.isfinite(loss_sum.item())
                    require(is_finite, f"the loss is not finite in epoch {epoch}; lower --learning-rate")
                    update_progress(step)
        return loss_sum.item() / step_count

    def update_frozen_layers(self, epoch: int, step_count: int) -> None:
        """Freeze or unfreeze the cacheable layers. On freezing, store their outputs for the frozen epochs ahead."""
        is_frozen = partial(self.optimizer.recipe.is_frozen_epoch, step_count=step_count)
        # On a GPU, storing the features would cost more time than it saves. All ranks must update the same weights.
        has_gpu = any(self.process_group.all_gather_object(self.process_group.device.type != "cpu"))
        if has_gpu or is_frozen(epoch) == bool(self.optimizer.frozen_slices):
            return
        self.optimizer.freeze_parameters(self.network.cacheable_parameters if is_frozen(epoch) else [])
        training, validation = self.dataloader.events, self.validator.events
        training.store.use_cached_features = validation.store.use_cached_features = False
        if self.optimizer.frozen_slices:
            frozen_epochs = takewhile(is_frozen, range(epoch, self.max_epochs + 1))
            training.cache_features(self.network, self.dataloader.count_store_outputs(frozen_epochs))
            validation.cache_features(self.network, self.validator.output_counts)

    def run_steps(self, plan: EpochPlan) -> Iterator[None]:
        """Start each step of the epoch, and yield after each."""
        events = self.dataloader.events
        if events.resident is None:
            return map(partial(train_step, self.optimizer, self.loss), self.dataloader.load_steps(plan))
        if self.resident_step is None:
            self.resident_step = ResidentStep(self.optimizer, self.loss, events.store, events.resident)
        return self.resident_step.run_steps(plan)

    def validate_ema_weights(self) -> Scores:
        with self.optimizer.use_ema_weights():
            return self.validator.compute_sampled_scores()

    def record_epoch(self, loss: float, metrics: dict[str, Any], start_time: float) -> tuple[list[dict[str, Any]], int]:
        """Save and log the epoch on the main process. Return the history and the best epoch, for broadcast."""
        state = self.state
        epoch, seconds = len(state.history) + 1, round(time.perf_counter() - start_time, 3)
        state.tensors |= self.optimizer.state_dict()
        best_score = state.history[state.best_epoch - 1]["val/score"] if state.history else None
        is_best_premature = self.optimizer.step_count / epoch * state.best_epoch < self.optimizer.recipe.min_steps
        # Without a validation score, the latest epoch is selected.
        if best_score is None or metrics["score"] is None or metrics["score"] > best_score or is_best_premature:
            state.best_epoch = epoch
            state.tensors["best"] = state.tensors["averaged"].clone()
        scores = {f"val/{name}": value for name, value in metrics.items()}
        state.history.append({"epoch": epoch, "seconds": seconds, "loss": loss, **scores})
        self.checkpointer.save(state)
        log_info(f"Epoch {epoch}: loss {loss:.3f}, validation score {format_metric(metrics['score'])}, {seconds:.1f} s")
        self.log_history(state.history)
        return state.history, state.best_epoch

    def compare_rank_weights(self) -> None:
        digest = hashlib.sha256(self.optimizer.weights.cpu().numpy().tobytes()).hexdigest()
        digests = self.process_group.all_gather_object(digest)
        if self.process_group.is_main_process and len(digests) > 1:
            result = "identical weights" if len(set(digests)) == 1 else "different weights; using those of rank 0"
            log_info(f"The {len(digests)} ranks hold {result}")
