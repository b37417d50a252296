"""Projections, and the inner loops that all products share."""
