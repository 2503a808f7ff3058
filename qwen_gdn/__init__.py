"""Fused Gated DeltaNet kernels for Qwen3.5 in Hugging Face Transformers."""
