"""Quantizing a model into a file."""
