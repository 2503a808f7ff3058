"""Continuous batching: a scheduler, state slots, a paged KV cache and a prefix cache around the decode step."""
