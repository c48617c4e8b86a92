"""Entry points that run `predict` and `evaluate` on every rank when started by a distributed launcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

from efficare.distributed import ProcessGroup
from efficare.evaluation.evaluate import evaluate_model
from efficare.inference.batch import predict
from trainer.launchers import init_process_group


def run_on_all_ranks(command: Callable[[Any, ProcessGroup], None], config: Any) -> None:
    process_group = init_process_group()
    command(config, process_group)
    process_group.close()


predict_on_all_ranks = partial(run_on_all_ranks, predict)
evaluate_on_all_ranks = partial(run_on_all_ranks, evaluate_model)
