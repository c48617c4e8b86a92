"""The dataset format, and the pipeline from its events to model batches."""
