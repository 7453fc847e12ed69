"""Compare with stock: runs a workflow both ways, and reports the times and the difference."""
