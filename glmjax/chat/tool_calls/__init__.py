"""From GLM's markup to tool calls."""
