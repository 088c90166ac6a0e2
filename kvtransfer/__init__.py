"""Moves KV between workers: what is sent, how it is checked, and the transports."""
