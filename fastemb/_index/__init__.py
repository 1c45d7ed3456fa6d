"""From a key to its row number, and what is noted about each row: its use and its changes."""
