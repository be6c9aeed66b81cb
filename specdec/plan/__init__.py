"""Reads and checks a config, and estimates its memory, without loading any weights."""
