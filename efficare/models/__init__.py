"""The models and their kernels."""
