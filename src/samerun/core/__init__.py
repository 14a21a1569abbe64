"""Entries, digests, dtypes, errors and the protocols: data, with no I/O and no framework."""
