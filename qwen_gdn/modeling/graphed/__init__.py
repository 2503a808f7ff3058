"""Inference replayed as CUDA graphs: one-token steps, short prompts, and the loop of `generate`."""
