"""Fused forwards for the host's transformer blocks: one file for each family, and the means to trust them."""
