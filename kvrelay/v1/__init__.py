"""Stubs generated from `proto/` by `make stubs`."""
