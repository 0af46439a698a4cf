"""What a spec says about its own training, carried out with Optax."""
