"""Trained draft heads: small decoders that guess from the verifier's own hidden states."""
