"""Builds tiny MIMIC-III input directories row by row."""

import csv
from datetime import datetime, timedelta

from efficare.data.synthetic.write import HEADERS

HEART_RATE = 211
ADMITTED = datetime(2150, 1, 1, 12)


class MimicBuilder:
    def __init__(self):
        self.rows = {name: [] for name in HEADERS}
        self.rows["D_ICD_DIAGNOSES"] = [{"ICD9_CODE": code} for code in ("4280", "042", "0389")]
        self.rows["D_ITEMS"] = [{"ITEMID": HEART_RATE, "LABEL": "Heart Rate"}]
        self.admitted = {}

    def add_stay(self, number, hours=60, born=datetime(2090, 1, 1), admitted=ADMITTED, died=None, codes=("4280",)):
        """Add a patient, an admission and a stay, all with ID `number`, and a heart rate in the first hour."""
        self.admitted[number] = admitted
        discharged = admitted + timedelta(hours=hours)
        ids = self.get_ids(number)
        death = None if died is None else admitted + timedelta(hours=died)
        self.rows["PATIENTS"].append(ids | {"GENDER": "F", "DOB": born})
        self.rows["ADMISSIONS"].append(ids | {"ADMITTIME": admitted, "DISCHTIME": discharged, "DEATHTIME": death})
        care_units = {"FIRST_CAREUNIT": "MICU", "LAST_CAREUNIT": "MICU", "FIRST_WARDID": 1, "LAST_WARDID": 1}
        self.rows["ICUSTAYS"].append(ids | care_units | {"INTIME": admitted, "OUTTIME": discharged, "LOS": hours / 24})
        self.rows["DIAGNOSES_ICD"] += [ids | {"ICD9_CODE": code} for code in codes]
        return self.add_event(number, 0.5, HEART_RATE, "80")

    def add_event(self, number, hour, item, value, stored=None, table="CHARTEVENTS", **cells):
        charted, stored = (
            None if offset is None else self.admitted[number] + timedelta(hours=offset) for offset in (hour, stored)
        )
        row = {"ITEMID": item, "CHARTTIME": charted, "STORETIME": stored, "VALUE": value}
        self.rows[table].append(self.get_ids(number) | row | cells)
        return self

    def add_item(self, item, label):
        self.rows["D_ITEMS"].append({"ITEMID": item, "LABEL": label})
        return self

    def get_ids(self, number):
        return dict.fromkeys(("SUBJECT_ID", "HADM_ID", "ICUSTAY_ID"), number)

    def write(self, directory):
        directory.mkdir(exist_ok=True)
        for name, rows in self.rows.items():
            with (directory / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, HEADERS[name].split(), extrasaction="ignore", lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
        return directory


def write_splits(path, **patients_by_split):
    rows = [f"{patient},{split}\n" for split, patients in patients_by_split.items() for patient in patients]
    path.write_text("patient_id,split\n" + "".join(rows))
    return path
