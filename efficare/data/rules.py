"""The rules that determine an event's value and availability time. They are stored with a dataset and its models."""

from collections.abc import Sequence
from dataclasses import dataclass

LAB_SOURCE = "lab"
LAB_DELAY_MINUTES = 120
MAX_LOOKBACK_HOURS = 100 * 8766


@dataclass(frozen=True, kw_only=True)
class EventRules:
    event_time: str = "available"
    """With "chart", store times are used only to order an event's corrections."""
    lab_delay_minutes: int = LAB_DELAY_MINUTES
    """The delay between the blood draw and the availability of a lab without a store time."""
    limits_and_pairs: bool = True
    """Whether `>90` and `120/80` are parsed as numbers rather than as text."""
    normalizes_text: bool = True
    """Whether names, units and texts are compared in normalized form, and `40%` or `less than 3` is a number."""
    strict_lab_times: bool = True
    """Whether the delay also applies to a lab without a source, and to one whose store time is not after its draw."""
    drops_duplicates: bool = False
    """Whether identical events without an event id are deduplicated, as they are in a user's export."""
    timezone: str | None = None
    """The time zone of times without a UTC offset."""
    missing_codes: tuple[float, ...] = ()
    true_values: tuple[float, ...] = ()
    date_only_items: tuple[int, ...] = ()
    """The ids of items whose time of day is not recorded."""
    lookback_hours: int | float = 0
    """Events up to this many hours before admission are available at hour 0."""
    lookback_without_limit: tuple[str, ...] = ()
    """The sources, such as past history, whose events are included with no lookback limit."""

    def describe_time_rules(self, has_delayed_labs: bool = True, inferred_labs: Sequence[str] = ()) -> list[str]:
        """Return the caveats about event timing that must accompany any metric."""
        descriptions = {
            "available": "at their chart time or, where a later one is recorded, their store time",
            "chart": "at their chart time, as in the benchmark",
        }
        sentences = [f"Events enter the inputs {descriptions[self.event_time]}."]
        if self.lab_delay_minutes and has_delayed_labs:
            delay = self.lab_delay_minutes
            sentences.append(f"A lab without a store time is available {delay} minutes after it was drawn.")
        if inferred_labs:
            names = "; ".join(inferred_labs)
            sentences.append(f"These items have no source, and are identified as labs by name: {names}.")
        if self.date_only_items:
            sentences.append(
                f"Items that are charted only at midnight have a date but no time: {len(self.date_only_items):,}. "
                "Without a store time they are available at the end of their day."
            )
        if self.lookback_hours:
            sentences.append(f"Events of the {self.lookback_hours:g} hours before admission are available at hour 0.")
        if self.lookback_without_limit:
            sentences.append(f"Events of {' and '.join(self.lookback_without_limit)} have no lookback limit.")
        return sentences
