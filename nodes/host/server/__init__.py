"""The host's server: its folders, nodes, prompts, log and routes."""
