"""The public classes: they check input once, and hand it to a backend."""
