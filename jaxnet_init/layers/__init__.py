"""Layers: specs that compute."""
