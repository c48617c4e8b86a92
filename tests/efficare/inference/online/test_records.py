import numpy as np

from efficare.data.alignment import IS_INPUT
from efficare.inference.online.records import RECORD, ResolvedEvents
from tests.support.stays import make_tiny_vocabulary


def test_simultaneous_texts_of_one_item_are_sorted_independently_of_arrival_order():
    records = np.zeros(2, RECORD)
    records["token"], records["value"], records["flags"] = [2, 5], np.nan, IS_INPUT
    for arrived_records in (records, records[::-1]):
        events = ResolvedEvents.from_records(arrived_records, np.zeros(2, np.int32)).to_encoded(make_tiny_vocabulary())
        assert events.token.tolist() == [5, 2]
