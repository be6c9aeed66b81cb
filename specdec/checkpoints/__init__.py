"""Finds and reads a model's files: configs, tensors in every format, and adapters."""
