"""Other people's kernels on the same inputs. Most need torch and an NVIDIA GPU, and run only if they are installed.

The signatures are those of the builds in vLLM 0.35.0. Putting the inputs in a peer's own layout is not timed.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import flash_workloads, workloads
from benchmarks.workloads import Run, Workload
from pallas_kernels.arrays.paging import PAGE_SIZE

_FLASH_MLA_DECODE_HEADS = 64


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    start: Callable[[Workload], tuple[Run, Any]]  # what to time, and its result in the reference's layout

    def is_installed(self) -> bool:
        return _find(self.module) is not None


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    """On the path, or among vLLM's files."""
    vllm = importlib.util.find_spec("vllm")
    homes = (vllm and vllm.submodule_search_locations) or []
    return importlib.machinery.PathFinder.find_spec(module, [*sys.path, *homes])


def _operators(library: str) -> Any:
    import torch

    spec = _find(library)
    assert spec is not None
    torch.ops.load_library(spec.origin)
    return getattr(torch.ops, library)


def _tensor(array: jax.Array, dtype: str | None = None) -> Any:
    import torch

    return torch.from_numpy(np.array(array).view(np.uint8)).cuda().view(getattr(torch, dtype or array.dtype.name))


def _started(call: Run, result: Callable[[Any], Any] = lambda returned: returned) -> tuple[Run, np.ndarray]:
    import torch

    def run() -> None:
        call()
        torch.cuda.synchronize()

    return run, result(call()).float().cpu().numpy()


def _lax_top_k(workload: Workload) -> tuple[Run, Any]:
    scores, rows = workload.inputs
    scores = jnp.where(jnp.arange(rows.capacity) < rows.lengths[:, None], scores, -jnp.inf)
    run = functools.partial(jax.jit(lambda scores: jax.lax.top_k(scores, workloads.TOP_K)[1]), scores)
    return run, rows.slots(np.sort(run(), axis=1))


def _deep_gemm_logits(workload: Workload) -> tuple[Run, Any]:
    """Its prefill kernel gets contiguous keys, which an engine would have to gather."""
    import deep_gemm
    import torch

    queries, rows, cache = workload.inputs
    vectors, weights, lengths, table = map(_tensor, (*queries, rows.lengths, rows.page_table))
    keys, scales = _tensor(cache.data[0]).reshape(table.numel(), -1), _tensor(cache.scales[0]).reshape(-1, PAGE_SIZE)
    if rows.per_sequence is None:
        pages, starts = table[0].long(), torch.zeros_like(lengths)
        gathered = keys[pages].reshape(rows.capacity, -1).view(torch.float8_e4m3fn), scales[pages].reshape(-1)
        return _started(
            lambda: deep_gemm.fp8_fp4_mqa_logits((vectors, None), gathered, weights, starts, lengths, rows.capacity)
        )

    paged = torch.cat([keys, scales.view(torch.uint8)], dim=1).reshape(len(keys), PAGE_SIZE, 1, -1)
    lengths = lengths.reshape(len(table), -1)
    vectors = vectors.reshape(*lengths.shape, *vectors.shape[1:])
    tasks = deep_gemm.get_num_sms() // (2 if rows.per_sequence == 4 else 1)  # four tokens take a pair of SMs
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, tasks)
    return _started(
        lambda: deep_gemm.fp8_fp4_paged_mqa_logits(
            (vectors, None), paged, weights, lengths, table, schedule, rows.capacity
        )
    )


def _deep_gemm(workload: Workload) -> tuple[Run, Any]:
    import deep_gemm
    import torch

    x, weights = workload.inputs
    a = _tensor(x.codes), deep_gemm.get_mn_major_tma_aligned_tensor(_tensor(x.scales))
    b = _tensor(weights.values[0], "float8_e4m3fn"), _tensor(weights.scales[0])
    out = torch.empty(len(a[0]), len(b[0]), dtype=torch.bfloat16, device=a[0].device)
    return _started(lambda: deep_gemm.fp8_gemm_nt(a, b, out, disable_ue8m0_cast=True), lambda _: out)


def _flash_mla_prefill(workload: Workload) -> tuple[Run, Any]:
    attend, (queries, selected, _, cache) = _operators("_flashmla_C").sparse_prefill_fwd, workload.inputs
    inputs = _tensor(queries), _tensor(cache.data[0], "bfloat16")[:, None], _tensor(selected)[:, None]
    return _started(lambda: attend(*inputs, workloads.SOFTMAX_SCALE, workloads.LATENT, None, None, None)[0])


def _flash_mla_decode(workload: Workload) -> tuple[Run, Any]:
    """It takes no fewer than 64 heads, and only its own FP8 rows: the latent, its four scales, and RoPE in BF16."""
    import torch

    attend, (queries, selected, _, cache) = _operators("_flashmla_C").sparse_decode_fwd, workload.inputs
    rows, latent, heads = _tensor(cache.data[0], "bfloat16"), workloads.LATENT, queries.shape[1]
    parts = rows[:, :latent].to(torch.float8_e4m3fn), rows.new_ones(len(rows), 4).float(), rows[:, latent:]
    pages = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)
    padded = jnp.pad(queries, ((0, 0), (0, _FLASH_MLA_DECODE_HEADS - heads), (0, 0)))
    inputs = _tensor(padded[:, None]), pages.reshape(-1, PAGE_SIZE, 1, pages.shape[1]), _tensor(selected[:, None])

    def call(*schedule: Any) -> Any:
        return attend(*inputs, None, None, *schedule, None, None, None, latent, workloads.SOFTMAX_SCALE)

    schedule = call(None, None)[2:]  # made once for all the layers of a step
    return _started(lambda: call(*schedule)[0], lambda out: out[:, 0, :heads])


def _flash_kda(workload: Workload) -> tuple[Run, Any]:
    """It has no convolution, so it gets the results of one. Our time includes that work."""
    import torch

    operators, (inputs, stacks, *_) = _operators("_flashkda_C"), workload.inputs
    (tokens, heads), width = inputs.beta.shape, flash_workloads.HEAD_WIDTH

    def convolved(x: Any, taps: Any) -> Any:
        padded = torch.nn.functional.pad(x.float(), (0, 0, taps.shape[1] - 1, 0))
        total = sum(padded[tap : tap + tokens] * taps[:, tap] for tap in range(taps.shape[1]))
        return torch.nn.functional.silu(total).bfloat16()

    *raw, forget, beta = map(_tensor, inputs)
    *taps, log_rate, bias = (_tensor(stack[0]) for stack in stacks)
    mixed = [convolved(x, each[:, 0]) for x, each in zip(raw, taps, strict=True)]
    wide = [x.reshape(1, tokens, heads, width) for x in (*mixed, forget)]
    out, device = torch.empty_like(wide[0]), beta.device
    workspace = torch.empty(operators.get_workspace_size(tokens, heads, 1), dtype=torch.uint8, device=device)
    gate = log_rate, bias.reshape(heads, width), flash_workloads.DECAY_FLOOR
    bounds = torch.tensor([0, tokens], dtype=torch.int32, device=device)
    states = [torch.zeros(1, heads, width, width, device=device) for _ in ("initial", "final")]
    return _started(
        lambda: operators.fwd(*wide, beta[None], width**-0.5, out, workspace, *gate, bounds, *states),
        lambda _: out.reshape(tokens, -1),
    )


LAX_TOP_K = Peer("lax.top_k", "jax", _lax_top_k)
DEEP_GEMM_LOGITS = Peer("DeepGEMM", "deep_gemm", _deep_gemm_logits)
DEEP_GEMM = Peer("DeepGEMM", "deep_gemm", _deep_gemm)
FLASH_MLA_PREFILL = Peer("FlashMLA", "_flashmla_C", _flash_mla_prefill)
FLASH_MLA_DECODE = Peer("FlashMLA, 64 heads, FP8 cache", "_flashmla_C", _flash_mla_decode)
FLASH_KDA = Peer("FlashKDA, no convolution", "_flashkda_C", _flash_kda)
