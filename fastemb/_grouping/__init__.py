"""A batch by distinct key."""
