"""Support for sharding a model, or its sequences, over several processes."""
