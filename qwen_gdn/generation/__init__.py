"""Prefill, decoding and sampling under CUDA graphs."""
