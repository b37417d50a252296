"""One mesh across several hosts. Each runs the same command and takes the same steps, and the first one reports."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from glmjax.errors import InputError
from glmjax.io.terminal import PrintableStream, printable
from glmjax.io.validation import as_flag, check_fields, flag, integer


@dataclass(frozen=True)
class Hosts:
    """Under vLLM's names."""

    nnodes: int = flag(1, "The number of hosts. Run the same command on each, but for --node-rank.")
    node_rank: int = flag(0, "This host's number. Host 0 writes the results.")
    master_addr: str | None = flag(None, "The address of host 0.")
    master_port: Annotated[int, integer(1, 65535)] = flag(29501, "A free port there.")

    def __post_init__(self) -> None:
        if not 0 <= self.node_rank < self.nnodes:
            raise InputError(f"--node-rank is {self.node_rank}, but must be from 0 to below --nnodes ({self.nnodes})")
        if (self.nnodes > 1) != bool(self.master_addr):
            raise InputError("--master-addr, the address of the host with rank 0, goes with --nnodes above 1")
        check_fields(self, as_flag)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if self.nnodes == 1:
            yield
            return
        import jax

        address = f"{self.master_addr}:{self.master_port}"
        jax.distributed.initialize(
            address,
            self.nnodes,
            self.node_rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        # The collective libraries print to the process's standard output, which must hold only results.
        results = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
        os.dup2(2, 1)
        try:
            with results, contextlib.redirect_stdout(None if self.node_rank else PrintableStream(results)):
                yield
        except InputError as error:  # an ordinary exit would wait for hosts that are themselves waiting for this one
            print(printable(f"glmjax: error: {error}"), file=sys.stderr, flush=True)
            os._exit(2)


def from_each(value: Any) -> list[Any]:
    """Every host's value, which must survive JSON, by rank. All hosts must call this at the same point."""
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(text.ljust(longest), np.uint8))]


def require_alike(what: str, parts: Iterable[Any]) -> None:
    """Hosts that differed in these would take different steps, and hang or mix up their sequences."""
    import jax

    if jax.process_count() > 1:
        digest = hashlib.sha256()
        for part in parts:
            digest.update(repr(part).encode())
        digests = from_each(digest.hexdigest())
        if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise InputError(f"hosts 0 and {odd[0]} differ in {what}: run the same command on the same files on each")
