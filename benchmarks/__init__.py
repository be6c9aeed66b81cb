"""The developers' experiments. Run one from a clone, as `python -m benchmarks.NAME`."""
