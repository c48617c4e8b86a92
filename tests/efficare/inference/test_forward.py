import numpy as np
import pytest

from efficare.data.collate import BatchStart
from efficare.data.encoded import EncodedEvents
from efficare.data.events import NEVER
from efficare.inference.forward import compute_hourly_outputs
from tests.support.stays import make_tiny_network, make_tiny_stays, make_tiny_vocabulary


@pytest.mark.parametrize("superseded_at", [NEVER, 3 * 3600])
def test_weight_corrected_within_its_hour_keeps_its_order_regardless_of_later_revisions(preset, superseded_at):
    stays, _ = make_tiny_stays([4])
    network = make_tiny_network(preset)

    def predict_first_two_hours(events):
        start = BatchStart.from_stays(stays)
        return compute_hourly_outputs(network, make_tiny_vocabulary(), start, [events], stays.bucket_counts)[:2]

    # Token 0 is a weight. The weight of second 300 is corrected to 60 after a weight of 120 is charted at second 1800.
    zeros = np.zeros(2, np.int32)
    error_free = EncodedEvents(zeros, zeros, zeros.astype(np.uint8), np.array([60, 120], np.float32))
    corrected = error_free.take(np.array([1, 0]))._replace(
        effective_at=np.array([1800, 300]), superseded_at=np.array([superseded_at, NEVER]), rank=np.array([1, 0])
    )
    np.testing.assert_allclose(predict_first_two_hours(corrected), predict_first_two_hours(error_free), atol=1e-6)
