"""Decodes clips and images, and samples frames."""
