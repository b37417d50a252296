"""What answers the items."""
