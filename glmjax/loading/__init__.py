"""From options, a machine and files to a model."""
