"""Users' files and input, and the terminal."""
