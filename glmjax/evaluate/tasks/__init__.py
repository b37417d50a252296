"""Where the items of each task come from."""
