"""Runs specdec on Ray Serve."""
