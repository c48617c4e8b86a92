"""Similarity between items of different datasets, by name and by value distribution."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from efficare.data.bins import QUANTILE_COUNT, QUANTILE_LEVELS

# The probability mass that each quantile represents. The tails are excluded, since they contain entry errors.
QUANTILE_WEIGHTS = np.gradient(QUANTILE_LEVELS) * (np.abs(QUANTILE_LEVELS - 0.5) < 0.48)

# Synonyms that no abbreviation rule matches. The first of each group is the canonical name.
SYNONYMS = [
    ("sodium", "na"),
    ("potassium", "k"),
    ("chloride", "cl"),
    ("calcium", "ca"),
    ("magnesium", "mg"),
    ("bicarbonate", "hco3", "bicarb", "bicar"),
    ("hematocrit", "haematocrit", "hct"),
    ("hemoglobin", "haemoglobin", "hgb", "hb"),
    ("wbc", "leukocytes", "leucocytes", "white blood cells"),
    ("bun", "urea nitrogen"),
    ("alt", "sgpt", "alat"),
    ("ast", "sgot", "asat"),
    ("alp", "alkaline phosphatase", "alkalinephos"),
    ("pao2", "po2"),
    ("paco2", "pco2"),
    ("spo2", "o2sat", "o2 sat", "o2 saturation"),
    ("hr", "heart rate", "heartrate", "pulse"),
    ("rr", "respiratory rate", "respiratoryrate", "resp rate", "respiration", "resp"),
    ("systolic", "sbp", "sys abp", "sys"),
    ("diastolic", "dbp", "dias abp", "dias"),
    ("map", "mean arterial pressure", "mean bp", "meanbp", "mbp"),
    ("noninvasive", "non invasive", "ni"),
    ("gcs", "glasgow coma scale"),
]
CANONICAL_NAMES = {synonym: group[0] for group in SYNONYMS for synonym in group}
SYNONYM_PATTERN = re.compile(r"\b(" + "|".join(sorted(CANONICAL_NAMES, key=len, reverse=True)) + r")\b")
# The first word of a lab test's name, after `tokenize_name` has replaced synonyms and SPECIMEN_WORDS are skipped.
LAB_TEST = re.compile(
    r"sodium|potassium|chloride|calcium|magnesium|bicarbonate|phosph\w*|hematocrit|hemoglobin|hba1c|wbc|rbc|platelets?"
    r"|plt|thrombocytes|neutrophils|lymphocytes|bun|urea|creat\w*|e?gfr|alt|ast|alp|ggt|ldh|ck|bili(rubin\w*)?|albumin|lipase"
    r"|pao2|paco2|ph|base|baseexcess|anion|lactate?|lactic|gluc|glucose|cholesterol|triglycerides?|trop\w*|bnp|crp"
    r"|procalcitonin|ferritin|inr|a?ptt|pt|fibrinogen"
)
SPECIMEN_WORDS = {"serum", "plasma", "blood", "arterial", "venous", "total", "direct", "ionized", "ionised", "s", "p"}
# PT and base also start the names of other items, such as `Pt position`, so they need the rest of the name.
AMBIGUOUS_LAB_TESTS = {"pt": ([], ["inr"]), "base": (["excess"], ["deficit"])}


class Conversion(NamedTuple):
    factor: float = 1
    shift: float = 0


IDENTITY_CONVERSION = Conversion()
POWERS_OF_TEN = [Conversion(10.0**power) for power in (-3, -2, -1, 1, 2, 3)]
# Conversions between an item's two common units, by name prefix. An arbitrary factor would give spurious matches.
UNIT_CONVERSIONS = {
    "temp": Conversion(1.8, 32),
    "weight": Conversion(2.20462),
    "height": Conversion(2.54),
    **dict.fromkeys(("pao2", "paco2", "etco2"), Conversion(7.50062)),
    "gluc": Conversion(18.016),
    "bun": Conversion(2.801),
    "calcium": Conversion(4.008),
    "magnesium": Conversion(2.431),
    "lactate": Conversion(9.008),
    "cholesterol": Conversion(38.67),
    "creat": Conversion(88.42),
    "bili": Conversion(17.1),
}
# Case mix differences between hospitals stay below this distance, so only a larger one triggers a unit conversion.
MIN_CONVERSION_DISTANCE = 2.0


def tokenize_name(name: str) -> list[str]:
    """Split a name into lowercase canonical words. For example, `NISysABP` gives `noninvasive` and `systolic`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name)
    normalized = " ".join(re.findall(r"[^\W_]+", spaced.lower()))
    return SYNONYM_PATTERN.sub(lambda match: CANONICAL_NAMES[match[0]], normalized).split()


@lru_cache(1 << 16)
def is_lab_test(name: str) -> bool:
    first, *rest = list(dropwhile(SPECIMEN_WORDS.__contains__, tokenize_name(name))) or [""]
    if first in AMBIGUOUS_LAB_TESTS:
        return rest[:1] in AMBIGUOUS_LAB_TESTS[first]
    return LAB_TEST.fullmatch(first) is not None


def find_similar_names(names: list[list[str]], others: list[list[str]]) -> Iterator[tuple[int, int, float]]:
    """Yield (index, other index, similarity) for pairs of names with words that start with the same two letters."""
    indices_by_prefix = defaultdict(list)
    for index, name in enumerate(others):
        for prefix in {word[:2] for word in name}:
            indices_by_prefix[prefix].append(index)
    for index, name in enumerate(names):
        for other in sorted({other for word in name for other in indices_by_prefix[word[:2]]}):
            yield index, other, compute_name_similarity(name, others[other])


def is_abbreviation(short: str, long: str) -> bool:
    return short == long or (len(short) > 2 and long.startswith(short))


def compute_name_similarity(name: list[str], other: list[str]) -> float:
    """Return the similarity of two tokenized names, from 0 to 1."""
    short, long = sorted(("".join(name), "".join(other)), key=len)
    if short == long:
        return 1
    if is_abbreviation(short, long):
        return 0.8 if len(name) == len(other) else 0.7
    shorter_name, longer_name = sorted((name, other), key=len)
    if all(
        any(is_abbreviation(word, other_word) or is_abbreviation(other_word, word) for other_word in longer_name)
        for word in shorter_name
    ):
        return 0.6
    letters = iter(long)
    if 2 < len(short) < 6 and short[0] == long[0] and all(letter in letters for letter in short):  # plt for platelets
        return 0.55
    return 0.8 * len(set(name) & set(other)) / len(set(name) | set(other))


def compute_quantile_distance(quantiles: np.ndarray, other: np.ndarray) -> float:
    """Return the mean absolute difference between two items' quantiles, relative to their dispersion."""
    stacked = np.stack([quantiles, other])
    dispersion = np.abs(stacked - stacked[:, [QUANTILE_COUNT // 2]]).mean(axis=0) @ QUANTILE_WEIGHTS
    return float(np.abs(quantiles - other) @ QUANTILE_WEIGHTS / max(dispersion, 1e-12))


def find_best_conversion(
    quantiles: np.ndarray, target_quantiles: np.ndarray, name: list[str]
) -> tuple[Conversion, float]:
    """Return the conversion that best maps `quantiles` to those of the target item `name`, and its residual."""

    def compute_residual(conversion: Conversion) -> float:
        return compute_quantile_distance(quantiles * conversion.factor + conversion.shift, target_quantiles)

    if compute_residual(IDENTITY_CONVERSION) < MIN_CONVERSION_DISTANCE:
        return IDENTITY_CONVERSION, compute_residual(IDENTITY_CONVERSION)
    prefixes = [prefix for prefix in UNIT_CONVERSIONS if any(word.startswith(prefix) for word in name)]
    candidates = [UNIT_CONVERSIONS[prefix] for prefix in prefixes]
    inverses = [Conversion(1 / factor, -shift / factor) for factor, shift in candidates]
    best = min([*candidates, *inverses, *POWERS_OF_TEN], key=compute_residual)
    best = best if compute_residual(best) < MIN_CONVERSION_DISTANCE / 2 else IDENTITY_CONVERSION
    return best, compute_residual(best)
