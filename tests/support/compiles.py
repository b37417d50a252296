"""Counts XLA compilations."""

import contextlib

import jax

_events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: _events.append(event))


@contextlib.contextmanager
def no_compilation():
    jax.jit(lambda: 0)()
    assert "/jax/core/compile/backend_compile_duration" in _events, "JAX has renamed the event"
    _events.clear()
    yield
    assert "/jax/core/compile/backend_compile_duration" not in _events
