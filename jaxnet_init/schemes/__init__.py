"""What sets the first values of a whole model: new rules for it, or rescaling on data."""
