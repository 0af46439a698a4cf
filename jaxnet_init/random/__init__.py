"""JAX's own random numbers, sooner: bits, keys, distributions and the routes that draw them."""
