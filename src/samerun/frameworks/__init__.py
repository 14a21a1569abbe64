"""Adapters for frameworks. No other part of samerun imports one."""
