"""Runs over files of prompts, which resume where they stopped."""
