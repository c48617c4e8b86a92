"""Batch and online inference: predictions and attributions from a bundle and events."""
