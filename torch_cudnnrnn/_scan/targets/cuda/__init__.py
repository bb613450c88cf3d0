"""The target for NVIDIA GPUs, which generates CUDA C++ from a program."""
