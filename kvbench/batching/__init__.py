"""`kvrelay bench batching`: the older ways to batch, as baselines for continuous batching."""
