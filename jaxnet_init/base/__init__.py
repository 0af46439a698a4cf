"""What every other folder builds on: immutable values, argument checks and run-time helpers."""
