"""Trains on synthetic stays with injected signals, and evaluates each signal."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from efficare.cli import main as efficare

# Stays for training and validation combined. The test split has the same number.
STAY_COUNT = 2000
HOURS = 24
NUMERIC_NOISE_ITEM_COUNT = 150
TEXT_NOISE_ITEM_COUNT = 20
RHYTHMS = ["Sinus", "Paced", "Flutter", "Bigeminy"]
# Fraction of stays with each signal.
PREVALENCES = {"text": 0.25, "change": 0.25, "rare": 0.03, "seldom": 0.25, "drug": 0.2}
RISKS = (0.05, 0.8)
ADMITTED = pd.Timestamp("2024-01-01")


def generate_events(signals: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    stay_ids = signals.index.to_numpy()
    parts = []

    def add_events(
        name: str, stays: np.ndarray, values: object, start_hour: float = 0, end_hour: float = HOURS
    ) -> None:
        hours = rng.uniform(start_hour, end_hour, len(stays))
        parts.append(
            pd.DataFrame({"stay_id": stays, "hour": hours, "name": name, "value": values}).astype({"value": str})
        )

    for index in range(NUMERIC_NOISE_ITEM_COUNT):
        add_events(f"Number {index}", stay_ids.repeat(2), rng.normal(50, 10, 2 * len(stay_ids)).round())
    for index in range(TEXT_NOISE_ITEM_COUNT):
        add_events(f"Text {index}", stay_ids.repeat(2), rng.choice(["Yes", "No", "Partly"], 2 * len(stay_ids)))

    # One value of a text item, charted once among its other values.
    add_events("Rhythm", stay_ids.repeat(5), rng.choice(RHYTHMS, 5 * len(stay_ids)))
    add_events("Rhythm", stay_ids, np.where(signals.text, "Asystole", RHYTHMS[0]))
    # Every stay has both values equally often. Only their order differs.
    for start_hour, early in ((0, True), (HOURS / 2, False)):
        pupils = np.where(signals.change == early, "Brisk", "Fixed")
        add_events("Pupils", stay_ids.repeat(2), pupils.repeat(2), start_hour, start_hour + HOURS / 2)
    add_events("Balloon pump", stay_ids[signals.rare], "On")
    # A numeric item that is less frequent than every noise item.
    add_events("Marker", stay_ids, (rng.normal(10, 1, len(stay_ids)) + 8 * signals.seldom.to_numpy()).round(1))
    # The dose is uninformative, and each distinct dose string is a separate token.
    treated_ids = stay_ids[signals.drug]
    add_events("Adrenaline", treated_ids, [f"{dose} mg" for dose in rng.integers(1, 16, len(treated_ids))])

    events = pd.concat(parts)
    return events.assign(time=ADMITTED + pd.to_timedelta(events.pop("hour"), "h").dt.floor("min"))


def compute_signal_aurocs(directory: Path) -> pd.DataFrame:
    """Return AUROCs per signal: `signal` and `model` predict the label, `found` is the model predicting the signal."""
    rng = np.random.default_rng(0)
    ids = np.arange(2 * STAY_COUNT)
    signals = pd.DataFrame({name: rng.random(len(ids)) < prevalence for name, prevalence in PREVALENCES.items()})
    labels = rng.random(signals.shape) < signals.map(lambda has_signal: RISKS[has_signal])
    stays = pd.DataFrame({"stay_id": ids, "patient_id": ids, "admitted_at": ADMITTED})
    stays["discharged_at"] = ADMITTED + pd.Timedelta(hours=HOURS)
    stays["split"] = np.select([ids < 0.85 * STAY_COUNT, ids < STAY_COUNT], ["train", "val"], "test")
    (directory / "raw").mkdir()
    stays.to_parquet(directory / "raw/stays.parquet")
    stays[["patient_id", "split"]].to_csv(directory / "splits.csv", index=False)
    generate_events(signals, rng).to_parquet(directory / "raw/events.parquet", index=False)

    def run_command(*arguments: object) -> None:
        efficare([*map(str, arguments), "--dataset", str(directory / "dataset")])

    run_command("build", "--input", directory / "raw", "--splits", directory / "splits.csv")
    for name in PREVALENCES:
        pd.DataFrame({"stay_id": ids, "hour": HOURS, "label": labels[name]}).to_csv(
            directory / f"{name}.csv", index=False
        )
        run_command("task", name, "--labels", directory / f"{name}.csv")
    with chdir(directory):  # MLflow writes its artifacts to the working directory.
        run_command(
            "train",
            "--tasks",
            *PREVALENCES,
            "--run",
            directory / "run",
            "--tracking-uri",
            f"sqlite:///{directory}/mlflow.db",
        )
    run_command("predict", "--model", directory / "run/model", "--split", "test", "--out", directory / "risks.parquet")
    risks = pd.read_parquet(directory / "risks.parquet").query(f"hour == {HOURS}").set_index("stay_id")
    signals = signals.loc[risks.index]
    labels = labels.loc[risks.index]
    pairs = {"signal": (labels, signals), "model": (labels, risks), "found": (signals, risks)}
    return pd.DataFrame(
        {
            title: {name: roc_auc_score(truth[name], score[name]) for name in PREVALENCES}
            for title, (truth, score) in pairs.items()
        }
    )
