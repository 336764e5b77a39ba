"""CUDA C++ for Hopper GPUs, compiled at start by the NVRTC that comes with PyTorch."""
