"""The public ops: each checks its arguments, chooses a back end and calls the autograd layer."""
