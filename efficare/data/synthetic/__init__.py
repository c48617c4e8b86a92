"""Synthetic ICU data in MIMIC-III's format."""
