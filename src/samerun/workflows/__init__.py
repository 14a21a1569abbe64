"""Jobs that run a user's program and then compare the recordings."""
