"""Views of comparisons and runs. They hold no logic of their own."""
