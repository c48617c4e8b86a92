"""The MIMIC-III benchmark's 17 variables, whose events determine which samples exist, and its 25 phenotypes."""

import csv
from functools import cache
from importlib.resources import files

CAPILLARY_REFILL = (115, 3348, 8377)
GLUCOSE = (807, 811, 1529, 3745, 50809, 50931, 51478, 220621, 225664, 226537)
OXYGEN_SATURATION = (646, 834, 8498, 50817, 220227, 220277)
PH = (780, 860, 1126, 1673, 3839, 4202, 4753, 50820, 50831, 51094, 51491, 220274, 223830)
DIASTOLIC_PRESSURE = (8368, 8440, 8441, 8502, 8503, 8504, 8506, 8507, 8555, 220051, 220180, 224643, 225310)
INSPIRED_OXYGEN = (189, 727, 3420, 3422, 223835)
COMA_SCALES = (184, 220739, 454, 223901, 198, 723, 223900)
HEART_RATE = (211, 220045)
HEIGHT = (1394, 226707, 226730)
MEAN_PRESSURE = (52, 224, 456, 3312, 3314, 3316, 3320, 3322, 6702, 220052, 220181, 224322, 225312)
RESPIRATORY_RATE = (614, 615, 618, 651, 3603, 220210, 224422, 224689, 224690)
SYSTOLIC_PRESSURE = (51, 442, 455, 3313, 3315, 3317, 3321, 3323, 6701, 220050, 220179, 224167, 225309, 227243)
TEMPERATURE = (676, 677, 678, 679, 3654, 3655, 223761, 223762)
WEIGHT = (763, 3580, 3581, 3582, 3693, 224639, 226512, 226531)

DECIMAL_ONLY_ITEMS = GLUCOSE + OXYGEN_SATURATION + PH
ANY_VALUE_ITEMS = (
    *(DIASTOLIC_PRESSURE + INSPIRED_OXYGEN + COMA_SCALES + HEART_RATE + HEIGHT),
    *(MEAN_PRESSURE + RESPIRATORY_RATE + SYSTOLIC_PRESSURE + TEMPERATURE + WEIGHT),
)
ALL_ITEMS = CAPILLARY_REFILL + DECIMAL_ONLY_ITEMS + ANY_VALUE_ITEMS
CAPILLARY_REFILL_VALUES = ("Brisk", "Delayed", "Normal <3 secs", "Abnormal >3 secs")


def _read_resource_csv(file_name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((files("efficare") / "resources" / file_name).read_text("utf-8").splitlines()))


PHENOTYPE_COUNT = 25


@cache
def get_phenotype_names() -> list[str]:
    return [row["name"] for row in _read_resource_csv("phenotypes_25.csv")]


@cache
def get_phenotypes_by_code(icd_version: int) -> dict[str, int]:
    """Return a mapping from each ICD code, without its dot, to an index into `get_phenotype_names()`."""
    rows = _read_resource_csv(f"icd{icd_version}cm_to_25_phenotypes.csv")
    return {row[f"icd{icd_version}cm_code"]: int(row["phenotype_index"]) - 1 for row in rows}
