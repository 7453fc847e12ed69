"""The `paged-quant` command."""
