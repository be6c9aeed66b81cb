"""Tensor parallelism: how weights are divided among ranks, and how the ranks talk."""
