"""Specs to and from plain data."""
