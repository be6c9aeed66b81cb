"""Batch jobs: `specdec generate` on JSON Lines."""
