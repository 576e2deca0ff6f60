"""Engines turn repaired clips into logits and embeddings: one on PyTorch, one on the C++ kernels alone."""
