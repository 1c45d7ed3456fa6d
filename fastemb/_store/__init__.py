"""A table's state: the key index, and row records in memory or in a file."""
