"""Prediction tasks: their samples, labels, types and output columns."""
