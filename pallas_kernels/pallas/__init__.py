"""Pallas: a second route to fused code, not the fast one. Its kernels are in indexer/pallas.py and moe/pallas.py."""
