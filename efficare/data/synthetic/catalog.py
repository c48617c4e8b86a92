"""Synthetic items, with their charting frequencies and dependence on the patient's state, and their events."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.benchmark import PHENOTYPE_COUNT
from efficare.data.synthetic.trajectories import DAY, HOUR, Trajectories

# item id, label, unit, mean, standard deviation, decimals, response to severity
NAMED_NUMERIC_ITEMS: dict[str, list[tuple]] = {
    "chart": [
        (211, "Heart Rate", "bpm", 86, 16, 0, 0.55),
        (618, "Respiratory Rate", "insp/min", 19, 5, 0, 0.5),
        (646, "SpO2", "%", 95, 2, 0, -0.4),
        (51, "Arterial BP [Systolic]", "mmHg", 122, 20, 0, -0.5),
        (8368, "Arterial BP [Diastolic]", "mmHg", 61, 12, 0, -0.3),
        (52, "Arterial BP Mean", "mmHg", 80, 14, 0, -0.5),
        (676, "Temperature C", "Deg. C", 37.1, 0.7, 1, 0.2),
        (198, "GCS Total", "points", 11, 1.5, 0, -0.7),
        (763, "Daily Weight", "kg", 81, 15, 1, 0.0),
        (226730, "Height (cm)", "cm", 169, 9, 0, 0.0),
    ],
    "lab": [
        (50931, "Glucose", "mg/dL", 135, 30, 0, 0.3),
        (50820, "pH", "units", 7.38, 0.06, 2, -0.6),
        (50813, "Lactate", "mmol/L", 3.0, 0.8, 1, 0.9),
        (50912, "Creatinine", "mg/dL", 1.8, 0.5, 1, 0.5),
    ],
    "output": [(40055, "Urine Out Foley", "ml", 160, 45, 0, -0.6)],
}
# item id, label, values in order of increasing severity, response to severity
NAMED_TEXT_ITEMS = {
    "chart": [
        (212, "Heart Rhythm", ["Normal Sinus", "Sinus Tachy", "Atrial Fib", "Vent. Tachy", "Asystole"], 0.8),
        (128, "Code Status", ["Full Code", "Do Not Resuscita", "Comfort Measures"], 0.6),
        (184, "Eye Opening", ["4 Spontaneously", "3 To speech", "2 To pain", "1 No Response"], 0.6),
    ],
}
# item count, first synthetic item id, fraction of text items, offset of the Zipf frequency distribution
CATALOG_PARAMETERS = {
    "chart": (3700, 300_000, 0.58, 75),
    "lab": (500, 60_000, 0.15, 25),
    "output": (136, 70_000, 0.0, 2),
}
SITES = "Left,Right,Arterial,Venous,Skin,Airway,Gastric,Renal,Pupil,Chest,Line,Wound,Vent,Pump,Limb".split(",")  # noqa: SIM905
ASPECTS = "Flow,Color,Site,Level,Tone,Rate,Index,Sound,Care,Size,Mode,Drain,Alarm,Pulse,Dose".split(",")  # noqa: SIM905
FINDINGS = [
    *("Normal", "None", "Clear", "Intact", "Trace", "Weak", "Dull", "Coarse", "Moderate", "Dusky", "Absent"),
    *("Left, then right", 'Says "no"', "Dry\\Cracked", "Severe", "Other/Remarks"),
]
# fraction of hours with events, distinct readings in such an hour, mean copies of each reading,
# fraction of rows charted outside the ICU stay
CHARTING_RATES = {"chart": (0.92, 29.0, 1.7, 0.01), "lab": (0.15, 16.0, 1.0, 0.5), "output": (0.12, 1.1, 1.0, 0.02)}
MALFORMED_VALUES = pa.array(["", "ERROR", "NULL", " 12", ">500", "<0.01", "7000400", "-1", "see note, p.2", "1.2.3"])


@dataclass(frozen=True)
class ItemCatalog:
    """The items of one source, sorted by descending frequency."""

    item_id: np.ndarray
    label: list[str]
    unit: pa.Array
    weight: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    precision: np.ndarray
    severity_response: np.ndarray
    phenotype: np.ndarray
    phenotype_response: np.ndarray
    level_count: np.ndarray
    """The number of distinct text values; 0 for a numeric item."""
    first_level: np.ndarray
    level_texts: pa.Array


@cache
def build_item_catalog(source: str) -> ItemCatalog:
    """Build the catalog of `source`. It ignores the seed, so a model can be applied to any synthetic dataset."""
    item_count, first_id, text_fraction, zipf_offset = CATALOG_PARAMETERS[source]
    rng = np.random.default_rng(first_id)
    item_id = first_id + np.arange(item_count)
    label = [f"{rng.choice(SITES)} {rng.choice(ASPECTS)} {source[0].upper()}{index}" for index in range(item_count)]
    unit = list(rng.choice(["", "ml", "mmHg", "mg/dL", "%"], item_count))
    mean = np.exp(rng.uniform(0, 6, item_count))
    std = mean * rng.uniform(0.08, 0.3, item_count)
    decimals = np.clip(np.round(rng.uniform(0.5, 3, item_count) - np.log10(std)), 0, 4)
    severity_response = rng.normal(0, 0.3, item_count) * (rng.random(item_count) < 0.4)
    phenotype_response = rng.normal(0, 0.9, item_count) * (rng.random(item_count) < 0.6)
    texts = [
        [str(text) for text in rng.choice(FINDINGS, rng.integers(2, 17), replace=False)] if is_text else []
        for is_text in rng.random(item_count) < text_fraction
    ]
    numeric_items = NAMED_NUMERIC_ITEMS[source]
    for index, row in enumerate(numeric_items):
        item_id[index], label[index], unit[index], *value_parameters = row
        mean[index], std[index], decimals[index], severity_response[index] = value_parameters
        texts[index] = []
        phenotype_response[index] = 0
    for index, text_row in enumerate(NAMED_TEXT_ITEMS.get(source, []), len(numeric_items)):
        item_id[index], label[index], texts[index], severity_response[index] = text_row
        phenotype_response[index] = 0
    weight = (np.arange(item_count) + zipf_offset) ** -2.7
    if source == "chart":
        weight[:6] *= 2
        weight[8:10] /= 20
    level_counts = np.array([len(values) for values in texts])
    return ItemCatalog(
        item_id=item_id,
        label=label,
        unit=pa.array([None if values else str(name) or None for name, values in zip(unit, texts, strict=True)]),
        weight=weight / weight.sum(),
        mean=mean,
        std=std,
        precision=10.0**decimals,
        severity_response=severity_response,
        phenotype=np.arange(item_count) % PHENOTYPE_COUNT,
        phenotype_response=phenotype_response,
        level_count=level_counts,
        first_level=np.cumsum(level_counts) - level_counts,
        level_texts=pa.array([text for values in texts for text in values] or [""]),
    )


def generate_events(
    trajectories: Trajectories, source: str, item_slice: slice, rng: np.random.Generator
) -> dict[str, pa.Array]:
    """Generate the rows of the items of `source` in `item_slice`, in order of hour with patients interleaved."""
    items = build_item_catalog(source)
    charted_fraction, reading_rate, mean_copies, outside_fraction = CHARTING_RATES[source]
    lengths = trajectories.outtime - trajectories.intime
    hour, stay = np.nonzero(np.arange(trajectories.severity.shape[1])[:, None] * HOUR < lengths)
    severity = trajectories.severity[stay, hour]
    weights = items.weight[item_slice]
    intensity = rng.gamma(3, 1 / 3, len(stay)) * np.exp(0.08 * severity) * (rng.random(len(stay)) < charted_fraction)
    reading = np.repeat(np.arange(len(stay)), rng.poisson(intensity * reading_rate * weights.sum()))
    item = np.arange(len(items.weight))[item_slice][rng.choice(len(weights), len(reading), p=weights / weights.sum())]
    item = bias_items_by_phenotype(items, item, trajectories.phenotypes, stay[reading], rng)
    copies = rng.geometric(1 / mean_copies, len(reading))
    reading = np.repeat(reading, copies)
    item = np.repeat(item, copies)
    stay = stay[reading]
    row_count = len(reading)

    # A random intercept per stay and item, constant over time.
    random_intercept = rng.standard_normal((len(lengths), 251))
    level = (
        items.severity_response[item] * severity[reading]
        + items.phenotype_response[item] * trajectories.phenotypes[stay, items.phenotype[item]]
        + 0.45 * random_intercept[stay, item % 251]
        + 0.75 * rng.standard_normal(row_count)
    )
    seconds = np.minimum(hour[reading] * HOUR + rng.integers(0, 4, row_count) * 900 + 60, lengths[stay])
    outside_rows = np.flatnonzero(rng.random(row_count) < outside_fraction)
    seconds[outside_rows] = -rng.integers(HOUR, 3 * DAY, len(outside_rows))
    charted = (trajectories.intime[stay] + seconds) // 60 * 60
    delay = (rng.exponential(22, len(severity)).astype(np.int64) - 3)[reading] * 60
    return {
        "SUBJECT_ID": pa.array(trajectories.subject_id[stay]),
        "HADM_ID": pa.array(trajectories.hadm_id[stay], mask=(seconds < 0) & (rng.random(row_count) < 0.4)),
        "ICUSTAY_ID": pa.array(trajectories.icustay_id[stay], mask=rng.random(row_count) < 0.001),
        "ITEMID": pa.array(items.item_id[item]),
        "CHARTTIME": pa.array(charted, pa.timestamp("s")),
        "STORETIME": pa.array(charted + delay, pa.timestamp("s")),
        "CGID": pa.array(14_000 + (stay * 7 + hour[reading] // 12) % 900),
        "VALUEUOM": items.unit.take(item),
        "ERROR": pa.array((rng.random(row_count) < 0.0005).astype(np.int8), mask=stay % 2 == 0),
        **generate_values(items, item, level, rng),
    }


def bias_items_by_phenotype(
    items: ItemCatalog, item: np.ndarray, phenotypes: np.ndarray, stay: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Chart the items related to a stay's phenotypes more often. The most frequent items are left unchanged."""
    phenotype = rng.integers(0, PHENOTYPE_COUNT, len(item))
    related = item - items.phenotype[item] + phenotype
    is_replaced = phenotypes[stay, phenotype] & (item >= PHENOTYPE_COUNT) & (related < len(items.weight))
    return np.where(is_replaced, related, item)


def generate_values(
    items: ItemCatalog, item: np.ndarray, level: np.ndarray, rng: np.random.Generator
) -> dict[str, pa.Array]:
    """Generate the VALUE and VALUENUM columns. A small fraction of the values is malformed."""
    level_counts = items.level_count[item]
    precision = items.precision[item]
    number = np.round((items.mean[item] + items.std[item] * level).clip(0) * precision) / precision
    numbers = pa.array(number, mask=level_counts > 0)
    # The distribution is skewed towards mild findings.
    grade = (level_counts * (level / 3.6).clip(0, 0.999) ** 1.6).astype(np.int64)
    texts = items.level_texts.take(pa.array(items.first_level[item] + grade, mask=level_counts == 0))
    values = pc.coalesce(numbers.cast(pa.string()), texts)
    is_malformed = rng.random(len(item)) < 0.002
    malformed = MALFORMED_VALUES.take(rng.integers(0, len(MALFORMED_VALUES), is_malformed.sum())).to_pylist()
    remarks = [f"Remark {rng.integers(1 << 40):x}" if rng.random() < 0.5 else value for value in malformed]
    return {
        "VALUE": pc.replace_with_mask(values, pa.array(is_malformed), pa.array(remarks, pa.string())),
        "VALUENUM": pc.if_else(is_malformed, None, numbers),
    }
