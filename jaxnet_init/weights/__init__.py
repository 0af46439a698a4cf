"""Pretrained weights: reading sources, naming their tensors, and converting their layouts."""
