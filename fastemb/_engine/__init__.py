"""One table's state and lock, and every operation on them. Input is checked before it is here."""
