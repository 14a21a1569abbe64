"""Views of what `health` and `precision` find."""
