"""Dropout as jitted functions, all on one fast mask."""
