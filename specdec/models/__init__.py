"""One decoder for the Llama family, and the loading of its checkpoints."""
