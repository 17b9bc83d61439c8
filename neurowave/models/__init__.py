"""Architectures, the checkpoint format and the shipped weights."""
