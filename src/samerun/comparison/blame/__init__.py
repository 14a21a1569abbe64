"""Stage 4 of a comparison: the module where the difference starts, and its cause."""
