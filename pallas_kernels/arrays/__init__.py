"""Caches, rings and other arrays that kernels share."""
