"""The device program, and the host code that queues it."""
