"""The commands that plan, convert, time, tune and check."""
