"""Benchmarks that users run on their own hardware."""
