"""Stage 2 of a comparison: how far apart two entries are. Numbers, with no verdict."""
