"""The way into the compiled kernels, for PyTorch's tensors and NumPy's arrays alike. It needs only NumPy."""
