import numpy as np
import pytest
from scipy.special import expit

from efficare.tasks.types import Binary
from efficare.tasks.types.base import AffineCalibration


@pytest.mark.parametrize(
    ("stay_count", "risk", "slope"), [(25, 0.11, 1.065), (250, 0.15, 1.414), (100_000, 0.2, 1.997)]
)
def test_shrinkage_to_training_prior_decreases_with_validation_size(stay_count, risk, slope):
    outputs = np.random.default_rng(0).normal(-4, 1, (stay_count, 1))
    label = 1.0 * (np.arange(stay_count) % 5 == 0)
    fitted = AffineCalibration(np.array([2.0]), np.array([3.0]))
    calibration = Binary().shrink_to_training_prior(fitted, outputs, label, np.arange(stay_count), np.arange(10) < 1)
    assert calibration.slope == pytest.approx([slope], abs=0.001)
    assert expit(outputs * calibration.slope + calibration.intercept).mean() == pytest.approx(risk, abs=0.002)
