"""Leakage detection rules and their findings, one per item and rule, each with its resolution status.

A rule that fails the audit requires both a large effect size and statistical significance.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.special import bdtrc
lazy from scipy.stats import hypergeom

from efficare.artifacts.provenance import Finding
from efficare.artifacts.version_tags import format_truncated_list
from efficare.data.bins import BIN_COUNT, NO_BIN
from efficare.data.dataset import Dataset, select_one_stay_per_patient
from efficare.data.selection import get_item_name_mask, mentions_code_status
from efficare.data.vocabulary import Vocabulary
from efficare.evaluation.leakage import counts as count
from efficare.evaluation.leakage.counts import BinarizedTask, FeatureCounts, binarize_task, count_features
from efficare.tasks.base import Task
from efficare.tasks.types import Regression
from efficare.utils.console import log_info, print_table

# Rule names, as stored in findings.
TARGET_LEAKAGE = "gives the outcome away"
CHARTED_LATE = "charted at the end"
CARE_LIMITATION = "a decision to limit care"
CHARTED_AT_ADMISSION = "charted at admission"
STRONG_PREDICTOR = "a strong predictor"
INHERITED = "found in the parent model"
# The informational rules, whose findings do not fail the audit, with their headings.
LISTED_RULES = {
    CARE_LIMITATION: "Decisions to limit care",
    STRONG_PREDICTOR: "Strong predictors",
    CHARTED_AT_ADMISSION: "Charted exactly at admission",
}

MIN_PATIENT_COUNT = 10
# The family-wise error rate, per rule and task.
SIGNIFICANCE_LEVEL = 0.01
MIN_TIMING_FRACTION = 0.9
# A bin set identifies a group if it is at least this many times as frequent in the group as in the other patients.
MIN_RATIO = 30
# It also does if its rate in the group exceeds the others' by this gap, among all patients or those with the item.
MIN_GAP = 0.7
# An event timestamped at admission has no reliable time, so a smaller gap suffices.
MIN_GAP_AT_ADMISSION = 0.5
# In both cases, it must cover at least this fraction of the group.
MIN_SENSITIVITY = 0.1
# A whole-stay label, such as a diagnosis, may describe an existing condition and so has legitimate predictors.
# It requires this ratio instead, or the gap among all patients.
MIN_RATIO_FOR_WHOLE_STAYS = 200
# A custom label is often a future value of a charted item, such as tomorrow's creatinine. A time series, or any numeric
# item for a regression, then predicts it legitimately, and is a leak only if it nearly equals the label.
MIN_REPEATED_FRACTION = 0.05
MIN_LABEL_COPY_GAP = 0.97
# The cause of such a state, such as dialysis, is specific to it but has low sensitivity.
MIN_SENSITIVITY_FOR_STATES = 0.25
# For any task, an extreme value of a time series, such as a lactate of 15, is specific but has low sensitivity.
MAX_EXTREME_VALUE_GAP = 0.5
TIMING_DESCRIPTIONS = {
    count.AT_ADMISSION: "exactly at admission",
    count.AT_DISCHARGE: "exactly at discharge",
    count.LATE: f"only in the stay's last {count.LAST_HOURS} hours",
}

# The bin sets against which an item's latest value is tested, each with its description.
# Descriptions omit bin edges, since in format 1 these are patients' values.
BINS = np.arange(NO_BIN + 1)
BIN_SETS = [
    ("charted", BINS >= 0),
    *(("a low value", edge >= BINS) for edge in range(BIN_COUNT - 1)),
    *(("a high value", (edge <= BINS) & (BINS < BIN_COUNT)) for edge in range(1, BIN_COUNT)),
    *(("a certain value", edge == BINS) for edge in range(1, BIN_COUNT - 1)),
]


class LeakCandidate(NamedTuple):
    feature: int
    strength: float
    evidence: str
    is_plausible: bool = False
    """Whether a legitimate predictor would give the same evidence, which makes the finding informational."""


def is_stamped_at_admission(timing: np.ndarray) -> np.ndarray:
    patients = timing[:, count.PATIENTS]
    return (patients >= MIN_PATIENT_COUNT) & (timing[:, count.AT_ADMISSION] >= MIN_TIMING_FRACTION * patients)


def find_charted_at_admission(timing: np.ndarray, first_item_feature: int) -> Iterator[LeakCandidate]:
    """Yield only whole items, since a single text can be charted only at admission by coincidence."""
    for feature in np.flatnonzero(is_stamped_at_admission(timing)).tolist():
        if feature >= first_item_feature:
            yield build_timing_candidate(timing, feature, count.AT_ADMISSION)


def find_charted_late(timing: np.ndarray) -> Iterator[LeakCandidate]:
    patients = timing[:, count.PATIENTS].astype(int)
    late = timing[:, count.LATE].astype(int)
    p_value = bdtrc(late - 1, patients, timing[:, count.EXPECTED_LATE] / patients.clip(1))
    is_late = (patients >= MIN_PATIENT_COUNT) & (late >= MIN_TIMING_FRACTION * patients)
    for feature in np.flatnonzero(is_late & (p_value * len(timing) < SIGNIFICANCE_LEVEL)).tolist():
        is_at_discharge = timing[feature, count.AT_DISCHARGE] >= MIN_TIMING_FRACTION * patients[feature]
        yield build_timing_candidate(timing, feature, count.AT_DISCHARGE if is_at_discharge else count.LATE)


def build_timing_candidate(timing: np.ndarray, feature: int, column: int) -> LeakCandidate:
    patient_count = timing[feature, count.PATIENTS]
    fraction = timing[feature, column] / patient_count
    timing_text = TIMING_DESCRIPTIONS[column]
    evidence = f"Charted {timing_text} for {fraction:.0%} of the {patient_count:,.0f} patients who have it."
    return LeakCandidate(feature, patient_count, evidence)


class GroupCounts(NamedTuple):
    """Patient counts of a group or of its complement."""

    size: int
    with_item: np.ndarray
    """Patients with the feature's item, features × 1."""
    in_bin_set: np.ndarray
    """Patients whose latest value is in the bin set, features × bin sets."""


def find_target_leakage(binarized: BinarizedTask, by_bin: np.ndarray, counts: FeatureCounts) -> Iterator[LeakCandidate]:
    """Yield features that identify a group or its complement, as a discharge home identifies survivors."""
    (features,) = np.nonzero(by_bin[:, :, 0].sum(axis=1) >= MIN_PATIENT_COUNT)
    bin_set_matrix = np.array([bins for _, bins in BIN_SETS], float).T
    at_admission = is_stamped_at_admission(counts.timing)[features]
    min_gap = np.where(at_admission, MIN_GAP_AT_ADMISSION, MIN_GAP)[:, None]
    is_whole_stay = binarized.task.timing == "end"
    min_ratio = MIN_RATIO_FOR_WHOLE_STAYS if is_whole_stay else MIN_RATIO
    # Each non-empty bin adds about three bin sets, and each is tested on every group and its complement.
    test_count = 3 * int(np.count_nonzero(by_bin[features, :, 0])) * 2 * len(binarized.groups)

    item_timing = counts.timing[counts.item[features]]
    is_time_series = item_timing[:, count.REPEATED] >= MIN_REPEATED_FRACTION * item_timing[:, count.PATIENTS]

    def is_plausible(row: int, bin_set: int, sensitivity: float, gap: float) -> bool:
        is_value_range = BIN_SETS[bin_set][0] != "charted"
        if not binarized.task.may_be_charted_state:
            return is_time_series[row] and is_value_range and gap < MAX_EXTREME_VALUE_GAP
        if is_time_series[row] or (isinstance(binarized.task.kind, Regression) and is_value_range):
            return gap < MIN_LABEL_COPY_GAP
        return sensitivity < MIN_SENSITIVITY_FOR_STATES and not at_admission[row]

    def count_group(size: int, bin_counts: np.ndarray) -> GroupCounts:
        with_item = bin_counts[counts.item[features]].sum(axis=1, keepdims=True)
        with_item = np.full_like(with_item, size) if is_whole_stay else with_item
        return GroupCounts(size, with_item, bin_counts[features] @ bin_set_matrix)

    patient_count = int(np.count_nonzero(binarized.hour))
    for column, group in enumerate(binarized.groups, 1):
        positives = count_group(binarized.labels[:, column - 1].sum(), by_bin[:, :, column])
        negatives = count_group(patient_count - positives.size, by_bin[:, :, 0] - by_bin[:, :, column])
        for preposition, target, others in (("with", positives, negatives), ("without", negatives, positives)):
            for row, bin_set in find_predictive_bins(target, others, min_ratio, min_gap, test_count):
                rate = target.in_bin_set[row, bin_set] / target.size
                other_rate = others.in_bin_set[row, bin_set] / others.size
                timing_text = "exactly at admission" if at_admission[row] else "beforehand"
                evidence = f"{binarized.task.title}: {BIN_SETS[bin_set][0]} {timing_text} for {rate:.0%} of the "
                evidence += f"{target.size:,} patients {preposition} {group}, and {other_rate:.1%} of the others."
                gap = rate - other_rate
                # Ties favor the smaller group, whose evidence is easier to read.
                strength = gap + (target.size < others.size) / 100
                yield LeakCandidate(features[row], strength, evidence, bool(is_plausible(row, bin_set, rate, gap)))


def find_predictive_bins(
    group: GroupCounts, others: GroupCounts, min_ratio: float, min_gap: np.ndarray, test_count: int
) -> np.ndarray:
    """Return the (feature row, bin set) index pairs that significantly separate `group` from `others`."""
    true_positives = group.in_bin_set
    false_positives = others.in_bin_set
    sensitivity = true_positives / max(1, group.size)
    # Add-one smoothing, since a bin set without false positives here may have some in other data.
    is_specific = (sensitivity * others.size >= min_ratio * (false_positives + 1)) & (true_positives > false_positives)
    gap_among_all = sensitivity - false_positives / max(1, others.size)
    gap_with_item = true_positives / group.with_item.clip(1) - false_positives / others.with_item.clip(1)
    gap = np.maximum(gap_among_all, gap_with_item * (others.with_item >= MIN_PATIENT_COUNT))
    is_common = (sensitivity >= MIN_SENSITIVITY) & (true_positives >= MIN_PATIENT_COUNT)
    is_match = is_common & (is_specific | (gap >= min_gap))
    matches = np.argwhere(is_match)
    if not len(matches):
        return matches
    in_bin_set = (true_positives + false_positives)[is_match]
    p_value = hypergeom.sf(true_positives[is_match] - 1, group.size + others.size, group.size, in_bin_set)
    return matches[p_value * test_count < SIGNIFICANCE_LEVEL]


def detect_leakage(
    dataset: Dataset, tasks: Sequence[Task], model_vocabulary: Vocabulary, allowed: Collection[str]
) -> list[Finding]:
    """Return the findings in the training split. Items missing from `model_vocabulary` get the status "excluded"."""
    vocabulary = dataset.read_vocabulary()
    stays = dataset.get_stay_arrays("train").take(select_one_stay_per_patient(dataset.get_stays("train")))
    if not len(stays) or not len(vocabulary):
        return []
    binarized_tasks = [binarize_task(task, stays) for task in tasks]
    counts = count_features(dataset, vocabulary, stays, binarized_tasks)
    names = vocabulary.table["name"].to_numpy()[counts.token]
    titles = np.concatenate([vocabulary.display_names, names[len(vocabulary) :]])
    # Matched per text rather than per item, so that "Disposition: Hospice" does not exempt "Disposition: Died".
    is_care_limitation = mentions_code_status(titles)
    model_item_ids = dataset.build_item_id_mapper(model_vocabulary)(vocabulary.items)
    is_model_input = np.isin(model_item_ids, model_vocabulary.items)[counts.token]
    is_allowed = get_item_name_mask(vocabulary, allowed)[counts.token]

    def find_care_limitations() -> Iterator[LeakCandidate]:
        for feature in np.flatnonzero(is_care_limitation).tolist():
            patient_count = counts.timing[feature, count.PATIENTS]
            yield LeakCandidate(feature, 0, f"Charted for {patient_count / len(stays):.1%} of patients.")

    def select_strongest(rule: str, candidates: Iterable[LeakCandidate]) -> Iterator[Finding]:
        """Yield the strongest finding per item name. Among items with the same name, model inputs take precedence."""
        best: dict[str, LeakCandidate] = {}
        ranked = sorted(candidates, key=lambda candidate: (not is_model_input[candidate.feature], -candidate.strength))
        for candidate in ranked:
            if is_care_limitation[candidate.feature] == (rule == CARE_LIMITATION):
                best.setdefault(names[candidate.feature], candidate)
        for name, (feature, _, evidence, _) in best.items():
            finding = Finding(item=name, feature=titles[feature], rule=rule, evidence=evidence, status="unsettled")
            if not is_model_input[feature]:
                finding["status"] = "excluded"
            elif rule in LISTED_RULES:
                finding["status"] = "listed"
            elif is_allowed[feature]:
                finding["status"] = "allowed"
            yield finding

    predictive: list[LeakCandidate] = []
    for binarized, by_bin in zip(binarized_tasks, counts.by_bin, strict=True):
        predictive += find_target_leakage(binarized, by_bin, counts)
    implausible = (candidate for candidate in predictive if not candidate.is_plausible)
    failures = [
        *select_strongest(TARGET_LEAKAGE, implausible),
        *select_strongest(CHARTED_LATE, find_charted_late(counts.timing)),
    ]
    failed = {finding["item"] for finding in failures}
    listed = [
        *select_strongest(CARE_LIMITATION, [*predictive, *find_care_limitations()]),
        *select_strongest(STRONG_PREDICTOR, predictive),
        *select_strongest(CHARTED_AT_ADMISSION, find_charted_at_admission(counts.timing, len(vocabulary))),
    ]
    return [*failures, *(finding for finding in listed if finding["item"] not in failed)]


def get_items_with_status(status: str, findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(finding["item"] for finding in findings if finding["status"] == status))


def print_findings(findings: Sequence[Finding]) -> None:
    possible_leaks = [finding for finding in findings if finding["rule"] not in LISTED_RULES]
    if possible_leaks:
        rows = [[row["feature"], row["status"], row["evidence"]] for row in possible_leaks]
        print_table(["Possible leak", "Status", "Evidence"], rows, text_columns=3)
    else:
        log_info("No leakage was detected in the training split.")
    for rule, heading in LISTED_RULES.items():
        if names := get_items_with_status("listed", (finding for finding in findings if finding["rule"] == rule)):
            log_info(f"{heading} (informational): {format_truncated_list(names)}")
