"""The report's text: what each metric means, performance relative to the baselines, and limitations."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from efficare.artifacts.calibration import format_uncalibrated_warning
from efficare.artifacts.version_tags import format_truncated_list
from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.evaluate import Evaluation
from efficare.evaluation.leakage.detection import CARE_LIMITATION, get_items_with_status
from efficare.evaluation.primary_metrics import get_primary_metrics
from efficare.report.html import capitalize_first, format_with_interval, get_outcome_title
from efficare.tasks.base import Task, TaskSpec
from efficare.tasks.types import Binary


class MetricInfo(NamedTuple):
    title: str
    """The title as it appears in the middle of a sentence."""
    description: str
    chance_level: Callable[[np.ndarray], float]
    """A function that computes the null model's value from the labels."""


def compute_class_fractions(label: np.ndarray) -> np.ndarray:
    return np.unique(label, return_counts=True)[1] / len(label)


def compute_null_micro_auroc(label: np.ndarray) -> float:
    """Return the micro-averaged AUROC of a null model that predicts each label's prevalence for every sample."""
    rate = label.mean(axis=0)
    concordance = (np.sign(rate[:, None] - rate) + 1) / 2
    return rate @ concordance @ (1 - rate) / max(1e-12, rate.sum() * (1 - rate).sum())


METRIC_INFO = {
    "auroc": MetricInfo("AUROC", "Probability that a case has a higher risk than a control. 1 is best.", lambda _: 0.5),
    "average_precision": MetricInfo("average precision", "PPV averaged over thresholds. 1 is best.", np.mean),
    "auprc": MetricInfo("AUPRC", "Close to average precision; computed as in the MIMIC-III benchmark.", np.mean),
    "brier": MetricInfo("Brier score", "Mean squared error of the predicted risk. 0 is best.", np.var),
    "utility": MetricInfo("utility", "Rewards timely alerts; penalizes false and missed ones. 1 is best.", lambda _: 0),
    "ave_auc_macro": MetricInfo("macro AUROC", "Unweighted mean of each outcome's AUROC. 1 is best.", lambda _: 0.5),
    "ave_auc_micro": MetricInfo(
        "micro AUROC", "AUROC of all outcomes pooled. Their prevalences alone raise it.", compute_null_micro_auroc
    ),
    "acc": MetricInfo(
        "accuracy",
        "Proportion of predictions whose most probable class is the observed one.",
        lambda label: compute_class_fractions(label).max(),
    ),
    "log_loss": MetricInfo(
        "log loss",
        "Mean negative log-probability of the observed class. 0 is best.",
        lambda label: -compute_class_fractions(label) @ np.log(compute_class_fractions(label)),
    ),
    "r2": MetricInfo("R²", "Proportion of the outcome's variance that is explained. 1 is best.", lambda _: 0),
    "mad": MetricInfo(
        "mean absolute error",
        "Mean absolute difference between predicted and observed values. 0 is best.",
        lambda label: np.abs(label - np.median(label)).mean(),
    ),
    "rmse": MetricInfo("RMSE", "Root mean squared error, which weights large errors more. 0 is best.", np.std),
    "kappa": MetricInfo("linearly weighted kappa", "Agreement over ten length-of-stay bins. 1 is best.", lambda _: 0),
}


def get_metric_titles(task: Task) -> dict[str, str]:
    """Return the titles of the task's primary metrics, by metric key, in order of importance."""
    titles = {metric: METRIC_INFO[metric].title for metric in get_primary_metrics(task).values()}
    if "mad" in titles and task.kind.unit:
        titles["mad"] += f" ({task.kind.unit})"
    return titles


VERDICT_PHRASES = {
    "better": "significantly better",
    "worse": "significantly worse",
    "not shown to differ": "no significant difference",
}
TIMING_PHRASES = {"hourly": "every hour", "end": "at the end of the stay", "some hours": "at selected hours"}
# The conventional minimum number of outcomes for a validation study.
MIN_OUTCOME_COUNT = 100
MAX_CALIBRATION_RATIO = 1.25


def describe_task(task: TaskSpec) -> str:
    timing = TIMING_PHRASES[task.timing]
    if task.hour:
        timing = f"{task.hour} {'hour' if task.hour == 1 else 'hours'} after ICU admission"
    return f"{get_outcome_title(task)}, predicted {timing}"


def describe_performance(evaluation: Evaluation, task: Task) -> str:
    result = evaluation.metrics[task.name]
    titles = list(get_metric_titles(task).items())[:2]
    metric, title = titles[0]
    if result[metric] is None:
        return f"The {title} is undefined on these stays."
    estimate = format_with_interval({"value": result[metric], "interval": result["intervals"][metric]})
    chance_level = METRIC_INFO[metric].chance_level(evaluation.predictions[task.name].label)
    sentences = [f"{capitalize_first(title)} {estimate}, versus {chance_level:g} for the null model."]
    if result.get("auroc") is not None:
        sentences.append(f"The case has the higher predicted risk in {result['auroc']:.0%} of case–control pairs.")
    for learner, comparison in result.get("comparisons", {}).items():
        clauses = [describe_difference(title, comparison["difference"][metric]) for metric, title in titles]
        sentences.append(f"Compared with {BASELINE_TITLES[learner].lower()}: {'; '.join(clauses)}.")
    return " ".join(sentences)


def describe_difference(title: str, difference: dict[str, Any]) -> str:
    return f"{VERDICT_PHRASES[difference['verdict']]} in {title}, Δ = {format_with_interval(difference)}"


def list_limitations(evaluation: Evaluation, metadata: dict[str, Any], audit: dict[str, Any]) -> Iterator[str]:
    """Yield the model's limitations in descending order of severity."""
    context = evaluation.context
    bundle = context.bundle
    if not audit["passed"]:
        yield "The audit failed, so performance may be inflated by leakage of future information."
    if metadata["synthetic"]:
        yield "The data is synthetic, so the results do not estimate performance in real patients."
    elif bundle.provenance.data.synthetic:
        yield "The model was trained on synthetic data."
    yield from context.notes
    for task in evaluation.tasks:
        if limitations := list(list_task_limitations(evaluation, task)):
            yield f"{get_outcome_title(task)}: {'; '.join(limitations)}."
    if uncalibrated := bundle.provenance.training.uncalibrated:
        yield format_uncalibrated_warning(bundle.tasks, uncalibrated)
    if features := [row["feature"] for row in metadata["shifts"]]:
        yield f"These predictors show drift from the training data: {format_truncated_list(features)}."
    if allowed := get_items_with_status("allowed", audit["findings"]):
        yield f"These predictors were flagged as suspected leakage, and allowed: {format_truncated_list(allowed)}."
    care_findings = [row for row in audit["findings"] if row["rule"] == CARE_LIMITATION]
    if names := format_truncated_list(get_items_with_status("listed", care_findings)):
        yield f"Predictors include treatment limitation decisions, so a high risk may only reflect them: {names}."
    if metadata["dataset"] in bundle.dataset_fingerprints and "site" not in context.dataset.manifest.split:
        yield "Internal validation only. Performance may be lower at another hospital."
    yield "The evaluation is retrospective. It does not show that acting on the predictions benefits patients."


def list_task_limitations(evaluation: Evaluation, task: Task) -> Iterator[str]:
    result = evaluation.metrics[task.name]
    predictions = evaluation.predictions[task.name]
    metric, title = next(iter(get_metric_titles(task).items()))
    interval = result["intervals"][metric]
    if not interval or interval[0] <= METRIC_INFO[metric].chance_level(predictions.label):
        yield "not significantly better than the null model"
    for learner, comparison in result.get("comparisons", {}).items():
        verdict = comparison["difference"][metric]["verdict"]
        if verdict != "better":
            relation = "significantly worse than" if verdict == "worse" else "no significant difference from"
            yield f"{relation} {BASELINE_TITLES[learner].lower()} in {title}"
    if isinstance(task.kind, Binary) and result["rows"]:
        if evaluation.bootstrap.count_patients(predictions.stay_index[predictions.label == 1]) < MIN_OUTCOME_COUNT:
            yield f"fewer than {MIN_OUTCOME_COUNT} of the evaluated patients had the outcome"
        elif abs(np.log(result["mean_risk"] / result["observed_rate"])) > np.log(MAX_CALIBRATION_RATIO):
            predicted, observed = result["mean_risk"], result["observed_rate"]
            ratio = f"{observed / predicted:.2f}" if predicted else "undefined"
            yield f"mean predicted risk {predicted:.1%}, observed rate {observed:.1%} (O/E ratio {ratio})"
