import numpy as np
import pytest

from efficare.evaluation.baselines.windows import WindowFeaturizer
from tests.support.stays import make_tiny_slots, make_tiny_stays, make_tiny_vocabulary


def test_features_ignore_events_after_sample_hour():
    featurizer = WindowFeaturizer(make_tiny_vocabulary(), make_tiny_slots())
    (_, (events,)) = make_tiny_stays([60])
    full_features = featurizer.compute_features(events, 70, 1, np.arange(1, 61))
    for hour in (1, 7, 30):
        truncated_features = featurizer.compute_features(events.take(events.hour < hour), 70, 1, np.array([hour]))
        np.testing.assert_allclose(truncated_features[0], full_features[hour - 1], rtol=1e-5)


def test_window_ends_at_sample_hour():
    featurizer = WindowFeaturizer(make_tiny_vocabulary(), make_tiny_slots())
    (_, (events,)) = make_tiny_stays([60], events_per_hour=20)
    first_item_features = featurizer.compute_features(events, 70, 1, np.array([40, 60]))[0, :: len(featurizer.numeric)]
    values = events.value[(events.token == 0) & (events.hour >= 34) & (events.hour < 40)].clip(60, 100)
    assert first_item_features[11:14] == pytest.approx([values.min(), values.max(), values.mean()], abs=0.11)
