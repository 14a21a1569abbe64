"""samerun in test suites."""
