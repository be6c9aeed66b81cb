"""Ingress, router and workers in one process, without Ray."""
