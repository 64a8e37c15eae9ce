"""A model's graph, and pictures of it."""
