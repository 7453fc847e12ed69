"""What to keep, evict and prefetch, decided with integers alone. Nothing here imports torch."""
