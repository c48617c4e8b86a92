"""Detects leakage in a dataset: items that were recorded later but exported as if they had been available earlier."""
