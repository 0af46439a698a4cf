"""Dropout and noise as jitted functions, all on the fast random path."""
