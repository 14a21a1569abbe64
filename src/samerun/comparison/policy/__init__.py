"""Stage 3 of a comparison: whether a measured error is rounding or a difference."""
