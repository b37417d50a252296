"""The formats of weights and activations."""
