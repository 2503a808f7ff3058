"""The public ops: each checks its arguments, chooses a backend and calls the autograd layer."""
