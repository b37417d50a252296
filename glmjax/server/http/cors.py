"""Lets the pages of named sites call the server from a browser."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from glmjax.server.http.request_log import ID_HEADER


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Around the whole application, so that a page can also read a 500. Client libraries add headers of their own."""
    if not origins:
        return app
    exposed = [ID_HEADER, "Retry-After"]
    return CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=exposed)
