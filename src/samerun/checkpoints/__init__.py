"""Checkpoints that restore in place, and loaders that resume."""
