"""The operations that a model is written in, and their implementations."""
