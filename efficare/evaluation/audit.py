"""The audit, which checks the data for leakage and the model for look-ahead."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from efficare.artifacts import version_tags
from efficare.artifacts.bundle import Bundle
from efficare.artifacts.mlflow_registry import RegisteredVersion, load_audit_tags
from efficare.artifacts.provenance import Finding
from efficare.artifacts.training_cohort import TrainingCohort, format_overlap_message
from efficare.data.dataset import Dataset
from efficare.data.selection import drop_items, get_item_name_mask, normalize_names, require_items
from efficare.data.vocabulary import Vocabulary
from efficare.evaluation.causality import TOLERANCE, compute_max_deviation
from efficare.evaluation.config import AuditConfig
from efficare.evaluation.held_out import load_training_cohorts
from efficare.evaluation.leakage.detection import detect_leakage, get_items_with_status, print_findings
from efficare.inference.context import InferenceContext
from efficare.tasks.base import Task
from efficare.tasks.registry import load_dataset_tasks
from efficare.utils.console import log_info, print_table
from efficare.utils.errors import require
from efficare.utils.outputs import write_json


def run_audit(
    context: InferenceContext,
    max_stays: int,
    training_cohort: TrainingCohort,
    allow: Collection[str],
    version: RegisteredVersion | None,
    tracking_uri: str | None,
) -> dict[str, Any]:
    """Audit a model on a dataset, and record the result in the tags of its registry `version`."""
    bundle = context.bundle
    previous = load_findings(bundle, tracking_uri)
    tasks = context.get_labelled_tasks()
    findings = detect_leakage_with_previous(context.dataset, tasks, bundle.vocabulary, allow, previous)
    sample = context.sample(max_stays)
    deviations = compute_max_deviation(sample)
    looks_ahead = max(deviations.values()) > TOLERANCE
    if version:
        failed_before = version.tags.get(version_tags.LOOK_AHEAD_TAG) == "failed"
        look_ahead_tags = {version_tags.LOOK_AHEAD_TAG: "failed" if looks_ahead or failed_before else "passed"}
        version.set_tags(version_tags.build_finding_tags(version.tags, findings) | look_ahead_tags)
    held_out_stays = context.table.filter(pc.field("split") != "train")
    return {
        "passed": not looks_ahead and not get_items_with_status("unsettled", findings),
        "looks_ahead": looks_ahead,
        "findings": findings,
        "stays": len(sample.stays),
        "tolerance": TOLERANCE,
        "largest_move": deviations,
        "held_out_patients_trained_on": training_cohort.count_overlap(held_out_stays),
    }


def load_findings(bundle: Bundle, tracking_uri: str | None) -> list[Finding]:
    """Return the unresolved and allowed findings for the bundle's weights, from training or a later audit."""
    tags = load_audit_tags(bundle.get_metadata(), tracking_uri)
    evidence = "An audit on another dataset has the evidence."
    findings = {
        name: Finding(item=name, feature=name, rule="found earlier", evidence=evidence, status="unsettled")
        for name in version_tags.parse_list_tag(tags, version_tags.LEAKS_FOUND_TAG)
    }
    for finding in reversed(bundle.provenance.training.findings):
        if finding["status"] in ("unsettled", "allowed"):
            findings[finding["item"]] = finding
    return apply_allowed(findings.values(), version_tags.parse_list_tag(tags, version_tags.LEAKS_ALLOWED_TAG))


def apply_allowed(findings: Iterable[Finding], allowed: Collection[str]) -> list[Finding]:
    allowed_names = set(normalize_names(allowed))
    return [
        {**finding, "status": "allowed"}
        if finding["status"] == "unsettled" and normalize_names([finding["item"]])[0] in allowed_names
        else finding
        for finding in findings
    ]


def detect_leakage_with_previous(
    dataset: Dataset, tasks: Sequence[Task], vocabulary: Vocabulary, allow: Collection[str], previous: Sequence[Finding]
) -> list[Finding]:
    """Detect leakage in `dataset`, and keep the `previous` findings that do not recur: a clean dataset clears none."""
    findings = detect_leakage(dataset, tasks, vocabulary, [*allow, *get_items_with_status("allowed", previous)])
    repeated = {*get_items_with_status("unsettled", findings), *get_items_with_status("allowed", findings)}
    return findings + apply_allowed((finding for finding in previous if finding["item"] not in repeated), allow)


def run_audit_command(config: AuditConfig) -> None:
    has_no_model = config.model == AuditConfig.model and not Path(config.model).exists()
    result = audit_data(config) if has_no_model else audit_model(config)
    if config.out:
        write_json(config.out, result)
    message = f"earlier predictions depend on later data: {config.model} looks ahead, and its metrics are not valid"
    require(not result.get("looks_ahead"), message)
    unresolved = version_tags.format_truncated_list(get_items_with_status("unsettled", result["findings"]))
    require(not unresolved, f"possible leaks are unresolved ({unresolved}); {version_tags.LEAK_RESOLUTION_HINT}")
    log_info("The audit passed.")


def audit_data(config: AuditConfig) -> dict[str, Any]:
    dataset = Dataset(config.dataset)
    vocabulary = dataset.read_vocabulary()
    require_items(vocabulary, [*config.exclude, *config.allow])
    log_info(f"There is no model in {config.model} yet, so only the data is checked for leakage.")
    model_vocabulary = drop_items(vocabulary, config.exclude)
    findings = detect_leakage(dataset, load_dataset_tasks(dataset), model_vocabulary, config.allow)
    print_findings(findings)
    return {"passed": not get_items_with_status("unsettled", findings), "findings": findings}


def audit_model(config: AuditConfig) -> dict[str, Any]:
    context = InferenceContext.open(config, config.split)
    for name in config.exclude:
        is_read = get_item_name_mask(context.bundle.vocabulary, [name]).any()
        require(not is_read, f"{config.model} reads {name}; train it again with --exclude")
    version = RegisteredVersion.from_bundle(context.bundle, config.tracking_uri)
    training_cohort = load_training_cohorts(context, config)
    result = run_audit(context, config.stays, training_cohort, config.allow, version, config.tracking_uri)
    print_findings(result["findings"])
    rows = [
        [name, "pass" if deviation <= TOLERANCE else "FAIL", f"{deviation:.1e}"]
        for name, deviation in result["largest_move"].items()
    ]
    print_table(["Look-ahead check", "Result", "Maximum deviation"], rows, text_columns=2)
    if not result["looks_ahead"]:
        log_info(f"No prediction depends on later data in the {result['stays']:,} checked stays.")
    log_info(format_overlap_message(result["held_out_patients_trained_on"]))
    if not version:
        log_info("The model is not in the registry, or the registry is unreachable, so the result was not recorded.")
    return result
