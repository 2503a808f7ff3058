"""Recurrent states and the KV cache."""
