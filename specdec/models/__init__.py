"""What a model computes: one decoder for every family, its draft heads and its vision towers."""
