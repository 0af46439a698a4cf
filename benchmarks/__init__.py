"""Speed and memory beside JAX, Flax and PyTorch. Run `python -m benchmarks`."""
