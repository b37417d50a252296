"""The server's own options."""

from dataclasses import dataclass

from glmjax.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 32 * 2**20
    max_num_queued_seqs: int = 4096

    def __post_init__(self) -> None:
        for name in ("served_model_name", "host", "api_key"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise InputError(f"--{name.replace('_', '-')} is empty")
        if not 0 <= self.port <= 65535:
            raise InputError(f"--port must be from 0 to 65535, not {self.port}")
        if self.max_body_bytes < 1:
            raise InputError(f"--max-body-bytes must be positive, not {self.max_body_bytes}")
        if self.max_num_queued_seqs < 0:
            raise InputError(f"--max-num-queued-seqs must be at least 0, not {self.max_num_queued_seqs}")
