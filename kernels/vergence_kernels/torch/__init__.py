"""Each job in plain PyTorch: these run anywhere, document the signatures, and check the kernels."""
