"""CUDA graphs of the decoder layers' forward and backward passes, for training steps that the host would hold up."""
