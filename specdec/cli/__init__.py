"""The `specdec` command."""

from specdec.cli.app import main

__all__ = ["main"]
