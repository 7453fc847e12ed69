"""Every ComfyUI internal that the pack touches."""
