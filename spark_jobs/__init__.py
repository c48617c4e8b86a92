"""Spark jobs that build datasets and compute attributions."""
