"""What each step runs. Integers and lists only."""
