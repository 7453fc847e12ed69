"""Text generation: a token's step with fixed shapes, replayed as a graph."""
