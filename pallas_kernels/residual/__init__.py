"""Norms and hyper-connections."""
