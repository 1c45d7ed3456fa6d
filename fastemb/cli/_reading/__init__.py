"""Turns users' files into labels and keys: bytes, then cells, then columns, then keys."""
