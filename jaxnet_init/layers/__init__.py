"""Layers and containers."""
