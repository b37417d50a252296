"""Choosing a token from a row of the vocabulary."""
