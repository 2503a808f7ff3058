"""The other Transformers models with a Gated DeltaNet layer. `patch` gives them the mixer and leaves the rest stock."""
