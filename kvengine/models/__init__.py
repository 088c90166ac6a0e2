"""Model shapes, checkpoints and the forward pass."""
