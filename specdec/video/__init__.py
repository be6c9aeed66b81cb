"""Decoding, frame sampling and token pruning."""
