"""What lies beneath the blocks: weights, batches, caches and launches that are shared."""
