"""What the backends that write CUDA C++ share: the compiler, the disk cache and the driver."""
