"""Sources of draft tokens. A new one is a file with a `Proposer`, and a line in registry.py."""
