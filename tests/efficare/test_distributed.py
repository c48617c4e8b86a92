import numpy as np
import pytest
import torch

from efficare import distributed


def test_message_serialization_round_trips_arrays_and_tensors():
    sent = {"loss": [1.5, None], "rows": np.arange(6).reshape(2, 3).T, "weights": torch.ones(2), "none": np.empty(0)}
    received = distributed.deserialize_message(distributed.serialize_message(sent))
    assert received["loss"] == sent["loss"]
    assert torch.equal(received["weights"], sent["weights"])
    for name in ("rows", "none"):
        np.testing.assert_array_equal(received[name], sent[name], strict=True)


def test_serialization_rejects_objects_that_require_pickle():
    with pytest.raises(TypeError, match="cannot serialize a builtin_function_or_method"):
        distributed.serialize_message({"call": print})
