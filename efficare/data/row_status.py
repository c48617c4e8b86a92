"""The status of an input row: kept, or the reason for which it was dropped."""

from enum import IntEnum


class RowStatus(IntEnum):
    """A row that belongs to two stays takes the lower of its two statuses."""

    KEPT = 0
    FLAGGED_AS_ERROR = 1
    AVAILABLE_ONLY_AFTER_THE_STAY = 2
    CHARTED_OUTSIDE_THE_STAY = 3
    STAY_NOT_IN_THE_COHORT = 4
    PATIENT_NOT_IN_THE_COHORT = 5
    NO_ADMISSION_ID = 6
    ADMISSION_NOT_IN_THE_COHORT = 7
    NAMES_ANOTHER_ICU_STAY = 8
    NAMES_AN_UNKNOWN_STAY = 9
    NO_TIME = 10
    NO_NAME = 11
    NOT_AN_ALLOWED_CODE = 12
    REPEATS_AN_EVENT_ID = 13
    DESCRIBES_THE_STAY = 14
    MARKED_AS_UNKNOWN = 15
    RETRACTS_AN_EVENT = 16
    REPLACED_BEFORE_IT_COUNTED = 17
    LEFT_OUT_BY_A_FILTER = 18
    NO_VALUE = 19
    REPEATS_ANOTHER_ROW = 20
    NO_ID = 21
    ID_IN_ANOTHER_FORMAT = 22  # equal to a known id except for letter case or leading zeros
    # The last three are not row statuses, but counters that are stored in the same array.
    COPY = 23  # an additional event from a row that belongs to two stays
    SECOND_OF_A_PAIR = 24  # an additional event from a value such as 120/80
    PLACEHOLDER_STORE_TIME = 25
