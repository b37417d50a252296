"""Whether a reply gives the expected answer."""
