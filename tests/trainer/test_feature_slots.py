import numpy as np
import pandas as pd

from efficare.models.feature_selection import CovarianceSums, normalize_per_label
from tests.support.commands import read_json
from tests.support.mimic import MimicBuilder


def test_z_scores_separate_signal_from_noise_for_rare_outcome():
    rng = np.random.default_rng(0)
    died = rng.random(4000) < 0.03
    features = rng.normal(size=(4000, 1000)) * np.where(died, 3, 1)[:, None]  # fewer values, higher variance
    features[rng.random((4000, 1000)) < 0.5] = 0
    features[:, 0] += 2 * died
    features[:, 1] = 0.1
    features[:, 500:] = rng.random((4000, 500)) < 0.008  # rare texts, which occur mostly in survivors
    sums = CovarianceSums(np.column_stack([died - died.mean(), 0 * died]), 1, features.shape[1])
    sums.add(np.arange(len(died)), np.zeros(len(died), np.int32), features.astype(np.float32))
    scores = np.abs(sums.compute_z_scores()[0])
    assert scores[0, 0] > 5
    assert scores[1:].max() < 3.6


def test_rare_item_gets_slot_only_if_associated_with_outcome(build, train, tmp_path):
    mimic = MimicBuilder().add_item(1, "Marker").add_item(2, "Noise")
    rng = np.random.default_rng(0)
    for number in range(1, 301):
        died = number % 2
        mimic.add_stay(number, died=55 if died else None)
        for hour in (1, 2):
            mimic.add_event(number, hour, 211, f"{rng.normal(80, 10):.0f}")
        if number % 3 == 0:
            mimic.add_event(number, 3, 1, f"{rng.normal(10 + 2 * died):.2f}")
            mimic.add_event(number, 3, 2, f"{rng.normal(10):.2f}")
    model = train(build(mimic.write(tmp_path / "raw")), "--epochs", 1) / "model"
    token_ids = read_json(model / "model.json")["architecture"]["remembered"]
    slots = pd.read_parquet(model / "vocabulary.parquet").word[token_ids].value_counts()
    assert slots.to_dict() == {"heart-rate": 1, "marker": 9}


def test_normalization_weights_rare_and_common_labels_equally():
    common, rare, uninformative = [40, 30, 20, 1, 2, 3], [0, 1, 2, 6, 10, 1], [1, 2, 3, 0, 0, 4]
    actual = normalize_per_label(np.column_stack([common, rare, uninformative])).max(axis=1)
    assert actual.tolist() == [40, 30, 20, 24, 40, 4]
