"""A module for each protocol, from its request to its reply."""
