"""Entries, digests and the files that hold them."""
