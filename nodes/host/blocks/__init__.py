"""Finds a model's blocks, has them recorded, and reports on them."""
