"""Routing, and the gated MLP of dense layers and experts."""
