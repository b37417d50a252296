"""Clients of servers, for evaluation and benchmarks."""
