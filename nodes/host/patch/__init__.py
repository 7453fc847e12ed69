"""The host's patcher, and its patches on paged layers."""
