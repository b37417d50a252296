"""What collectives need."""
