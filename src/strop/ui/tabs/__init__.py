"""Each has a function `build`, which lays a tab out and connects its events."""
