"""The tags of a registered model version, and the description that is generated from them.

A bundle is immutable, so later results, such as test metrics or resolved audit findings, are stored in tags.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from efficare.utils.console import escape_markdown
lazy from efficare.artifacts.bundle import BundleMetadata
lazy from efficare.artifacts.migrations import upgrade_description

LEAKS_FOUND_TAG = "leaks.found"
LEAKS_ALLOWED_TAG = "leaks.allowed"
LOOK_AHEAD_TAG = "audit.look_ahead"
VERDICT_TAG = "audit"
MAX_LISTED_NAMES = 8
MAX_DESCRIPTION_LENGTH = 5000  # MLflow's limit
TRUNCATION_NOTE = "\n\nThe version's tags have the rest."
LEAK_RESOLUTION_HINT = (
    "train with --exclude ITEM if it is a leak, or run `efficare audit --allow ITEM` if its timestamps are correct"
)
type Tags = Mapping[str, str]


def format_truncated_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return "; ".join(names[:MAX_LISTED_NAMES]) + (f"; and {omitted_count:,} more" if omitted_count > 0 else "")


def get_data_name(format_name: str, is_synthetic: bool) -> str:
    """Return the display name of the data. Synthetic data uses the MIMIC-III format but must not be labelled as it."""
    return "synthetic data" if is_synthetic else format_name


def build_initial_tags(metadata: BundleMetadata) -> dict[str, str]:
    data, training = metadata.data, metadata.training
    tags = {
        "data": f"{get_data_name(data.format, data.synthetic)}, {data.training_stays:,} training stays",
        "data.fingerprint": data.fingerprint,
        "tasks": ", ".join(metadata.tasks),
        "preset": metadata.settings.preset,
        "fingerprint": metadata.fingerprint,
        "epoch": f"{training.best_epoch} of {training.epochs}",
        **{f"val.{name}": f"{score:.3f}" for name, score in training.validation.items()},
    }
    if training.parent:
        tags |= {"parent.fingerprint": training.parent.fingerprint, "parent.run_id": training.parent.run_id}
    if metadata.settings.exclude:
        tags["excluded"] = "; ".join(metadata.settings.exclude)
    if training.calibrated_on:
        tags["calibrated_on"] = training.calibrated_on.fingerprint
    return tags | build_finding_tags({}, training.findings)


def parse_list_tag(tags: Tags, key: str) -> list[str]:
    return json.loads(tags.get(key, "[]"))


def build_finding_tags(tags: Tags, findings: Collection[Mapping[str, Any]]) -> dict[str, str]:
    """Add the findings to `tags`. Names are never removed: a clean dataset must not clear another's findings."""
    names = {
        key: json.dumps([finding["item"] for finding in findings if finding["status"] in statuses])
        for key, statuses in ((LEAKS_FOUND_TAG, ("unsettled", "allowed")), (LEAKS_ALLOWED_TAG, ("allowed",)))
    }
    return merge_audit_tags([tags, names])


def merge_audit_tags(records: Collection[Tags]) -> dict[str, str]:
    """Merge the audits of one set of weights. A failure in any audit takes precedence."""
    merged = {}
    for key in (LEAKS_FOUND_TAG, LEAKS_ALLOWED_TAG):
        if names := {name for tags in records for name in parse_list_tag(tags, key)}:
            merged[key] = json.dumps(sorted(names), ensure_ascii=False)
    if results := {tags[LOOK_AHEAD_TAG] for tags in records if LOOK_AHEAD_TAG in tags}:
        merged[LOOK_AHEAD_TAG] = "failed" if "failed" in results else "passed"
    return merged


def get_promotion_blocker(tags: Tags) -> str | None:
    """Return the reason why the version must not be promoted, or None."""
    if tags.get(LOOK_AHEAD_TAG) == "failed":
        return "its predictions depend on later data"
    allowed = parse_list_tag(tags, LEAKS_ALLOWED_TAG)
    unresolved = [name for name in parse_list_tag(tags, LEAKS_FOUND_TAG) if name not in allowed]
    return f"it uses items with suspected leakage ({format_truncated_list(unresolved)})" if unresolved else None


def get_audit_verdict(tags: Tags) -> str:
    if reason := get_promotion_blocker(tags):
        return f"failed: {reason}"
    return "passed" if LOOK_AHEAD_TAG in tags else "not run"


def format_description(tags: Tags) -> str:
    """Format the tags, which users may have added to or deleted, as a Markdown description within MLflow's limit."""
    text = "\n\n".join(format_paragraphs(tags))
    if len(text) <= MAX_DESCRIPTION_LENGTH:
        return text
    text = text[: MAX_DESCRIPTION_LENGTH - len(TRUNCATION_NOTE)]
    return (text.rpartition("\n")[0] or text).rstrip() + TRUNCATION_NOTE


def is_generated_description(description: str, tags: Tags) -> bool:
    """Return whether this or an earlier release generated `description` from `tags`, so that no user has edited it."""
    actual = upgrade_description(description)
    expected = "\n\n".join(format_paragraphs(tags))
    if actual.endswith(TRUNCATION_NOTE):  # the truncation point depends on the release's wording
        return expected.startswith(actual.removesuffix(TRUNCATION_NOTE))
    return actual == expected


def format_paragraphs(raw_tags: Tags) -> Iterator[str]:
    # A change to this text needs an entry in DESCRIPTION_REPLACEMENTS, or stored descriptions count as user edits.
    tags = defaultdict(str, {key: escape_markdown(value) for key, value in raw_tags.items()})
    yield (
        f"Predicts {tags['tasks']}. The {tags['preset']} model, trained on {tags['data']} "
        f"(fingerprint {tags['data.fingerprint']}). Epoch {tags['epoch']} was selected."
    )
    if "calibrated_on" in tags:
        yield f"Recalibrated on the dataset {tags['calibrated_on']}."
    yield f"**Audit:** {tags[VERDICT_TAG]}."
    scores: dict[str, list[str]] = {}
    for key, value in sorted(tags.items()):
        split, _, metric = key.partition(".")
        if metric and re.fullmatch(r"val|test(-\w+)?", split):
            scores.setdefault(split, []).append(f"- {escape_markdown(metric)}: {value}")
    if not any(split.startswith("test") for split in scores):
        yield "**Test performance:** none yet; run `efficare evaluate`."
    for split, lines in scores.items():
        heading = "Validation performance at that epoch" if split == "val" else "Test performance (95% CI)"
        _, _, dataset = split.partition("-")
        yield f"**{heading}{dataset and f', on the dataset {dataset}'}:**"
        yield "\n".join(lines)
    if "report" in tags:
        yield f"[The report]({tags['report']})"
