"""Compute kernels. Each has a PyTorch reference implementation and a faster Numba or Triton equivalent."""
