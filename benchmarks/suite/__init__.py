"""The end-to-end benchmark: its cases, how they are measured, and the figures drawn from them."""
