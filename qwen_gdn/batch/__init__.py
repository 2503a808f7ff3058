"""Sequence boundaries, padding and the metadata of one forward pass."""
