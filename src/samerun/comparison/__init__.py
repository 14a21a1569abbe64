"""Pairing entries, measuring their differences, and assigning blame."""
