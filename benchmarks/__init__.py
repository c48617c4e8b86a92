"""Benchmarks that measure each performance claim and its baseline in the same run."""
