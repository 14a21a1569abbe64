"""Digests that are computed on a tensor's own device, with Triton, and equal the host's.

`scan` reads a tensor once, in spans, on the program's stream. `fold` combines the spans of a whole
batch of tensors on a side stream. `batches` launches both, and `check` holds them against the host.
"""
