"""What is wrong with one run, with no reference. Digests are enough for every check."""
