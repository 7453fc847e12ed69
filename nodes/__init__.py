"""The nodes and routes. Importing this package alone needs no ComfyUI."""
