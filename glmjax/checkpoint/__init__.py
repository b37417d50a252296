"""A checkpoint's files: its config, and its tensors in each format and container."""
