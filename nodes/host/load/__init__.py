"""From a file to a paged model."""
