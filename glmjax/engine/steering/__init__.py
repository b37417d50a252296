"""Constrained decoding: which tokens a sequence may be given next."""
