"""Runners carry out plans, in order: the only place where a plan meets tensors."""
