"""The `efficare` CLI. A subcommand's implementation is imported only after its flags are parsed."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from efficare.adapters.config import BuildConfig, InspectConfig
from efficare.artifacts.config import PromoteConfig
from efficare.cli.command import run_command
from efficare.cli.config import DemoConfig
from efficare.data.config import DownloadConfig, SynthConfig
from efficare.evaluation.config import AuditConfig, CalibrateConfig, EvaluateConfig, ReportConfig
from efficare.inference.config import MatchConfig, PredictConfig
from efficare.tasks.config import LabelConfig, TaskConfig
from efficare.utils.workers import import_without_gc
from spark_jobs.config import ExplainConfig
from trainer.config import AblateConfig, CrossvalConfig, EmbedConfig, TrainConfig

COMMANDS: dict[str, tuple[type, str]] = {
    "demo": (DemoConfig, "efficare.cli.demo:run_demo"),
    "synth": (SynthConfig, "efficare.data.synthetic.write:write_synthetic_data"),
    "download": (DownloadConfig, "efficare.data.download:download_dataset"),
    "inspect": (InspectConfig, "efficare.adapters.mapping.draft:inspect_tables"),
    "build": (BuildConfig, "spark_jobs.pipeline:build_dataset"),
    "task": (TaskConfig, "efficare.tasks.define:run_task_command"),
    "labels": (LabelConfig, "efficare.evaluation.prediction_files:write_labels"),
    "match": (MatchConfig, "efficare.inference.match:match_items"),
    "embed": (EmbedConfig, "trainer.embeddings:build_embeddings"),
    "train": (TrainConfig, "trainer.run:run_training"),
    "evaluate": (EvaluateConfig, "efficare.cli.scoring:evaluate_on_all_ranks"),
    "predict": (PredictConfig, "efficare.cli.scoring:predict_on_all_ranks"),
    "audit": (AuditConfig, "efficare.evaluation.audit:run_audit_command"),
    "ablate": (AblateConfig, "trainer.experiments.ablate:run_ablation"),
    "crossval": (CrossvalConfig, "trainer.experiments.crossval:run_cross_validation"),
    "explain": (ExplainConfig, "spark_jobs.attribution:explain_predictions"),
    "report": (ReportConfig, "efficare.report.cohort:write_report"),
    "calibrate": (CalibrateConfig, "efficare.evaluation.recalibrate:recalibrate_model"),
    "promote": (PromoteConfig, "efficare.artifacts.mlflow_registry:promote_version"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("efficare", description="Hourly ICU predictions from every charted event.")
    parser.add_argument("--version", action="version", version=version("efficare"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (config_type, _) in COMMANDS.items():
        subparsers.add_parser(name, help=config_type.__doc__)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    config_types = {command: config_type for command, (config_type, _) in COMMANDS.items()}
    run_command(name, config_types, lambda config: import_without_gc(COMMANDS[name][1])(config), arguments[1:])
