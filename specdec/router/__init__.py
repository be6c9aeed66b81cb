"""What the router runs: it queues, places and batches sequences, prunes their video tokens, and fails over."""
