"""Replacing a worker's weights in place, and putting it to sleep."""
