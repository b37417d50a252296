"""Takes the port. This imports little, so that a busy port is reported at once."""

import socket

from glmjax.errors import InputError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # the second is for a host name that cannot be encoded
        raise InputError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from error
    # Connections inherit it. Without it, small chunks wait for the client to acknowledge the ones before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
