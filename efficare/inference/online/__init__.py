"""Inference on in-memory tables: whole stays at once, or ongoing stays hour by hour."""
