"""A function's source, and the names that it reaches."""
