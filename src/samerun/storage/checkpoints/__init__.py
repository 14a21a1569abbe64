"""The files of samerun's own checkpoints."""
