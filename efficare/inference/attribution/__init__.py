"""Feature attribution: for single predictions, and aggregated over many stays."""
