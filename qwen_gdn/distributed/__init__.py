"""Support for sharding a model over several processes."""
