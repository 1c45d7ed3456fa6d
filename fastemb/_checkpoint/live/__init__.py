"""Between tables and files."""
