"""The server's own options."""

import re
from dataclasses import dataclass
from typing import Annotated

from glmjax.errors import InputError
from glmjax.io.validation import Count, Natural, as_flag, check_fields, flag, integer

_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:.]+\])(:\d+)?")  # as a browser writes it


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str  # in replies and metrics
    model_aliases: tuple[str, ...] = ()  # further names that a request may give
    host: str = flag("127.0.0.1", "0.0.0.0 accepts other machines.")
    port: Annotated[int, integer(0, 65535)] = flag(8000, "0 takes a free one.")
    api_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    max_body_bytes: Count = flag(32 * 2**20, "A larger request gets a 413.")
    max_num_queued_seqs: Natural = flag(4096, "The most sequences beyond --max-num-seqs; more get a 429.")
    disable_log_stats: bool = flag(False, "Leave out the line on throughput every 10 seconds.")

    def __post_init__(self) -> None:
        for name in ("served_model_name", "host", "api_key"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise InputError(f"{as_flag(name)} is empty")
        if not all(name.strip() for name in self.model_aliases):
            raise InputError("--served-model-name is empty")
        if wrong := [origin for origin in self.allowed_origins if not _ORIGIN.fullmatch(origin)]:
            raise InputError(
                f"--allowed-origins cannot have {wrong[0]!r}: name each site as in https://chat.example.com:8443, "
                "in lower case, with no path and no wildcard"
            )
        check_fields(self, as_flag)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.served_model_name, *self.model_aliases]))
