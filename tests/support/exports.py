"""A small hospital export in the generic input schema."""

from datetime import datetime, timedelta

import pandas as pd

START = datetime(2024, 3, 14, 8, 30)
ITEMS = {220045: ("chart", "Heart Rate", "bpm"), 220048: ("chart", "Rhythm", ""), 50820: ("lab", "pH", "units")}


def get_time(hours):
    return START + timedelta(hours=hours)


def make_export(stays=8):
    """Return the export's tables. Stay n lasts 48 + 6n hours, and ends in death if n is odd."""
    numbers = range(1, stays + 1)
    tables = {
        "stays": [
            {
                "stay_id": 100 + n,
                "patient_id": n,
                "admitted_at": START,
                "discharged_at": get_time(48 + 6 * n),
                "died_at": get_time(48 + 6 * n) if n % 2 else None,
                "died_in_hospital": n % 2,
                "age": 40 + n,
                "sex": "FM"[n % 2],
            }
            for n in numbers
        ],
        "events": [
            {"stay_id": 100 + n, "time": get_time(hour), "source": source, "item": item, "name": name, "unit": unit}
            | {"value": {"Heart Rate": str(60 + n + hour), "Rhythm": "Sinus; regular", "pH": f"7.{n}"}[name]}
            for n in numbers
            for hour in (1, 12, 40)
            for item, (source, name, unit) in ITEMS.items()
        ],
        "diagnoses": [{"stay_id": 100 + n, "code": ["428.0", "038.9"][n % 2], "icd_version": 9} for n in numbers],
    }
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}


def write_csvs(directory, tables, **options):
    for name, rows in tables.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        rows.to_csv(directory / f"{name}.csv", index=False, **options)
    return directory
