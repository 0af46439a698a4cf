"""Wrappers: specs that edit the Params or the forward pass of another."""
