"""The indexer's keys, their scores and the top-k."""
