"""The `attention` input: which kernel serves each call of the host's attention. Start at `policy.py`."""
