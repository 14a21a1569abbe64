"""One `Watcher` for each framework. It turns a model's calls into entries."""
