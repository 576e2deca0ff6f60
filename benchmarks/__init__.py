"""The plain-PyTorch baseline, pytest-benchmark suites, and the CPU and GPU comparisons."""
