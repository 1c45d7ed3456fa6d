"""Records: what a row and its state look like in memory, and how they are read and copied."""
