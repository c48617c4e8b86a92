"""Token embeddings, model training and multi-run experiments."""
