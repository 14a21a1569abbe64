"""JAX's arrays, and how values are read from inside its transformations."""
