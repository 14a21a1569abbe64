"""Where the measuring is done: on this machine's threads, or on a Ray cluster."""
