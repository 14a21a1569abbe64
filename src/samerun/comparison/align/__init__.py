"""Stage 1 of a comparison: which entry of one run meets which of the other."""
