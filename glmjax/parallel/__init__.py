"""Sharding files, collectives and hosts."""
