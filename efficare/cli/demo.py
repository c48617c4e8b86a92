"""The `demo` command, which runs all pipeline stages in sequence."""

from efficare.adapters.config import BuildConfig
from efficare.cli.config import DemoConfig
from efficare.data.config import SynthConfig
from efficare.data.dataset import Dataset
from efficare.data.synthetic.write import write_synthetic_data
from efficare.evaluation.config import EvaluateConfig, ReportConfig
from efficare.evaluation.evaluate import evaluate_model
from efficare.report.cohort import write_report
from efficare.tasks.builtin import MORTALITY_HOUR
from efficare.utils.console import console
from spark_jobs.attribution import explain_predictions
from spark_jobs.config import ExplainConfig
from spark_jobs.pipeline import build_dataset
from spark_jobs.session import launch_jvm_async
from trainer.config import EmbedConfig, FastTextConfig, TrainConfig
from trainer.embeddings import build_embeddings
from trainer.run import run_training


def run_demo(config: DemoConfig) -> None:
    input_directory = config.input or config.out / "raw"
    dataset = config.out / "buckets"
    fasttext = FastTextConfig(token_budget=300_000)
    launch_jvm_async()
    if config.input is None:
        console.rule("efficare synth")
        write_synthetic_data(SynthConfig(out=input_directory, patients=config.patients))
    console.rule("efficare build")
    build_dataset(BuildConfig(input=input_directory, dataset=dataset, splits=config.splits))
    console.rule("efficare embed")
    build_embeddings(EmbedConfig(dataset=dataset, fasttext=fasttext))
    console.rule("efficare train")
    run_training(TrainConfig(dataset=dataset, run=config.out, fasttext=fasttext, epochs=config.epochs))
    model = str(config.out / "model")
    console.rule("efficare evaluate")
    evaluate_model(EvaluateConfig(model=model, dataset=dataset, out=config.out / "evaluation"))
    console.rule("efficare explain")
    max_stay_hours = int(Dataset(dataset).get_stays("test")["hours"].to_numpy().max())
    explanation_directory = config.out / "explanation"
    hour = min(MORTALITY_HOUR, max(1, max_stay_hours))
    explain_predictions(ExplainConfig(model=model, dataset=dataset, out=explanation_directory, hour=hour))
    console.rule("efficare report")
    write_report(ReportConfig(model=model, dataset=dataset, out=config.out / "report.html"))
