"""What surrounds one call of a model."""
