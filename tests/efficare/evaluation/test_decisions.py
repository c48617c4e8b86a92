import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from efficare.evaluation.decisions import compute_confusion_per_100, compute_net_benefit
from efficare.evaluation.predictions import Predictions
from efficare.report.summary import METRIC_INFO
from efficare.tasks import types


def test_net_benefit_weights_false_positives_by_threshold_odds():
    predictions = Predictions(np.arange(5), np.ones(5), np.array([1, 1, 0, 0, 0]), np.array([0.9, 0.3, 0.6, 0.25, 0.1]))
    assert compute_net_benefit(predictions, np.array([0.2, 0.5])) == pytest.approx([(2 - 2 / 4) / 5, (1 - 1) / 5])


def test_alert_before_horizon_is_not_true_positive():
    label = np.array([0, 1, 0, 1, 0, 0, 0, 0])
    risk = np.array([0.1, 0.9, 0.9, 0.1, 0.1, 0.9, 0.1, 0.1])
    predictions = Predictions(np.arange(8) // 2, np.arange(8) % 2 + 1, label, risk)
    assert compute_confusion_per_100(predictions, 0.5) == {
        "true_positive": 25,
        "false_negative": 25,
        "false_positive": 25,
        "true_negative": 25,
    }


def test_primary_metrics_have_metric_info_and_chance_level_matches_base_rate_model():
    for task_type in (types.Binary, types.Multilabel, types.Multiclass, types.Regression, types.RemainingStay):
        assert set(task_type.primary_metrics.values()) <= set(METRIC_INFO)
    label = np.random.default_rng(0).random((200, 3)) < [0.1, 0.3, 0.5]
    rates = np.tile(label.mean(axis=0), 200)
    assert METRIC_INFO["ave_auc_micro"].chance_level(label) == pytest.approx(roc_auc_score(label.ravel(), rates))
