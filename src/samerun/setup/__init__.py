"""What a run built: descriptions of objects and of the environment, and their diff."""
