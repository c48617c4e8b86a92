import numpy as np

from efficare.inference.online.event_log import EventLog
from efficare.inference.online.records import RECORD


def test_duplicates_are_detected_as_log_grows():
    records = np.zeros(70_000, RECORD)
    log = EventLog()
    records["event_id"] = np.random.default_rng(0).integers(-(2**63), 2**63, len(records))
    for start in range(0, len(records), 5000):
        new_records, has_revisions = log.add(records[: start + 5000], has_ids=True)
        assert (new_records.tobytes(), has_revisions) == (records[start : start + 5000].tobytes(), False)
    assert log.get_records().tobytes() == records.tobytes()


def test_each_event_version_is_stored_once():
    records = np.zeros(70_000, RECORD)
    log = EventLog()
    records["event_id"], records["digest"] = 7, np.arange(len(records))
    assert log.add(records, has_ids=True)[1]
    new_records, has_revisions = log.add(records[::-1], has_ids=True)
    assert (len(new_records), has_revisions, len(log.get_records())) == (0, False, len(records))
