"""Quantized checkpoint formats."""
