"""Pairing runs that are not twins, by what their tensors hold."""
