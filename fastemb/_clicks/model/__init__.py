"""A factorization machine on one table: its maths, its epochs and how good it is."""
