"""The run folder, checkpoint folders, and the files that other tools write."""
