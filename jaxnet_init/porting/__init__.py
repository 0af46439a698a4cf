"""A JAX model beside a live PyTorch module: which tensor is which, and where they differ."""
