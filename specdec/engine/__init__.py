"""Scheduling, workers and sampling: everything between a request and the decoder."""
