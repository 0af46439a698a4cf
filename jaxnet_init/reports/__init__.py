"""Summaries, statistics and findings, and the forms in which people read them."""
