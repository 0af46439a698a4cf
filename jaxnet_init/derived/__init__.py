"""Wrappers that compute a kernel from other parameters: LoRA, weight norm and spectral norm."""
