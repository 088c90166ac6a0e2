"""Prometheus metrics, for requests and for the cluster."""
