"""Checks and times the GPU back end on random weights: `python -m specdec.bench.gpu`."""
