"""Connections, bodies and events, whatever the protocol."""
