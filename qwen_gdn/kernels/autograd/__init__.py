"""Backward functions and custom-op registration for the kernel backends."""
