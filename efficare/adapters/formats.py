"""Detects the format of an input directory and dispatches to its adapter."""

from efficare.adapters import generic, meds, mimic, physionet2012, physionet2019
from efficare.adapters.base import SourceData
from efficare.adapters.config import BuildConfig
from efficare.adapters.mapping import adapter as mapping_adapter
from efficare.utils.errors import InputError, require
from efficare.utils.locations import require_access

ADAPTERS = (mimic, physionet2012, generic, meds, physionet2019, mapping_adapter)


def extract_source_data(config: BuildConfig) -> SourceData:
    path = config.input
    require_access(path)
    if path.is_file() and physionet2019.matches_format(path):
        return physionet2019.extract_source_data(config)
    require(path.is_dir(), f"{path} is not a directory; pass --input, or generate example data with `efficare synth`")
    if config.mapping:
        return mapping_adapter.extract_source_data(config)
    for adapter in ADAPTERS:
        if adapter.matches_format(path):
            return adapter.extract_source_data(config)
    raise InputError(
        f"{path} matches no known format; pass the directory with ICUSTAYS.csv (MIMIC-III), icu/ (MIMIC-IV), "
        "set-a (PhysioNet 2012), training/ (PhysioNet 2019), "
        "patient.csv (eICU), clif_adt (CLIF), metadata/ and data/ (MEDS), or stays.csv and events.csv; "
        "or describe your tables with `efficare inspect` and --mapping"
    )
