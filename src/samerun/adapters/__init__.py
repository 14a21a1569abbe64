"""One `ArrayAdapter` for each array library, and what samerun reads of frameworks' objects."""
