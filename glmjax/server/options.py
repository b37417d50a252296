"""The server's own options."""

from dataclasses import dataclass
from typing import Annotated

from glmjax.errors import InputError
from glmjax.io.validation import Count, Natural, as_flag, check_fields, flag, integer


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str
    host: str = flag("127.0.0.1", "0.0.0.0 accepts other machines.")
    port: Annotated[int, integer(0, 65535)] = flag(8000, "0 takes a free one.")
    api_key: str | None = None
    max_body_bytes: Count = flag(32 * 2**20, "A larger request gets a 413.")
    max_num_queued_seqs: Natural = flag(4096, "The most sequences beyond --max-num-seqs; more get a 429.")

    def __post_init__(self) -> None:
        for name in ("served_model_name", "host", "api_key"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise InputError(f"{as_flag(name)} is empty")
        check_fields(self, as_flag)
