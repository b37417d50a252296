"""The demo trainer computes what the runtime does with the folder that it exports."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from glmjax.loading.checkpoints import declare, read_weights
from glmjax.loading.options import ModelOptions
from glmjax.model.mtp import Reused
from glmjax.model.parts.batch import Batch
from scripts.train_demo import batches, blocks, kda
from scripts.train_demo.architecture import DRAFT_STEPS
from scripts.train_demo.export import export
from scripts.train_demo.glm5_next import GLM5_NEXT
from scripts.train_demo.tensors import as_served, initial_weights
from scripts.train_demo.tokenizer import train_tokenizer
from tests.support.models import EXACT


def token_by_token(queries, keys, values, log_decays, betas, segments):
    def step(state, token):
        query, key, value, log_decay, beta, continues = token
        state = state * continues * jnp.exp(log_decay)[:, None]
        state += jnp.outer(beta * key, value - key @ state)
        return state, query @ state

    tokens = [x[0, 0] for x in (queries, keys, values, log_decays, betas)]
    empty = jnp.zeros((keys.shape[-1], values.shape[-1]))
    return jax.lax.scan(step, empty, (*tokens, jnp.diff(segments[0], prepend=0) == 0))[1][None, None]


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["mixed", "fastest", "none, with one key"])
def test_the_chunked_delta_rule_and_its_gradients_equal_the_recurrence(decay):
    rng = np.random.default_rng(0)
    segments = np.repeat([1, 2, 3, 4], [37, 4, 7, 48])[None]  # edges inside a chunk and between two
    queries, keys, values, cotangent = rng.normal(size=(4, 1, 1, 96, 8))
    log_decays, betas = kda.GATE_LOWER_BOUND * rng.random(keys.shape) ** 6, rng.random((1, 1, 96, 1))
    if decay == "fastest":
        log_decays[:] = kda.GATE_LOWER_BOUND
    elif decay != "mixed":
        log_decays[:], betas[:], keys[:] = 0, 1, 1
    inputs = queries, keys / np.linalg.norm(keys, axis=-1, keepdims=True), values, log_decays, betas

    def with_gradients(rule, *inputs):
        outputs, pull_back = jax.vjp(lambda *inputs: rule(*inputs, segments), *inputs)
        return outputs, *pull_back(jnp.asarray(cotangent))

    with jax.default_matmul_precision("highest"):
        results = [jax.jit(with_gradients, static_argnums=0)(r, *inputs) for r in (kda.delta_rule, token_by_token)]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=EXACT, rtol=0, equal_nan=False)


@jax.jit
def runtime_logits(model, token_ids):
    """The main model's logits, then each draft step's, with the true tokens in place of drafted ones."""
    length, pages = len(token_ids), -(-len(token_ids) // 64)
    batch = Batch(token_ids, jnp.array([length]), jnp.array([0]), jnp.arange(pages)[None])
    hidden, cache = model(batch, model.new_cache(pages))
    states, reused = [hidden], None
    for step in range(1, DRAFT_STEPS + 1):
        hidden, cache, selected = model.draft(batch.with_tokens(jnp.roll(token_ids, -step)), hidden, cache, reused)
        states.append(hidden)
        reused = Reused(selected, jnp.int32(step))
    return jnp.stack([model.logits(state) for state in states])


@pytest.mark.slow
def test_exact_mode_on_the_exported_flash_equals_the_trainers_forward_pass(tmp_path, monkeypatch):
    specs, tokenizer, rng = GLM5_NEXT.specs, train_tokenizer(), np.random.default_rng(0)
    weights = jax.device_get(initial_weights(specs, seed=0))
    for name, spec in specs.items():
        if spec.role in ("gain", "bias", "balance"):  # they start at values that would hide mistakes
            weights[name] = weights[name] + rng.normal(0, 0.2, spec.stacked_shape).astype(np.float32)
        if spec.storage == "bf16":
            weights[name] = weights[name].astype(ml_dtypes.bfloat16).astype(np.float32)
    weights["self_attn.indexer.wq_b.weight"][0] = 0  # every score of the first indexer ties
    weights = jax.device_get(jax.jit(lambda weights: as_served(specs, weights, jnp.float32))(weights))
    export(tmp_path, GLM5_NEXT, weights, tokenizer)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10_000_000

    batch = batches.held_out_batch(tokenizer, batches.Packing(1, GLM5_NEXT.pool), seed=1)
    # The draft layer zeroes the first embedding of even examples only, and glmjax of none.
    batch = batch._replace(segments=np.where(batch.segments > 0, 2 * batch.segments - 1, 0))
    monkeypatch.setattr(blocks, "round_like_fp8", lambda x: x)  # exact mode rounds no activations
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(GLM5_NEXT.forward)(weights, batch, np.True_)
    expected = np.concatenate([outputs.logits, outputs.draft_logits[:, 0]])

    # An example that follows others in its row, starts inside a chunk and is far longer than the selection.
    (span,) = np.nonzero(batch.segments[0] == 3)
    assert span[0] % kda.CHUNK and len(span) > 4 * GLM5_NEXT.config["text_config"]["index_topk"]
    found = declare(ModelOptions(model=tmp_path, dtype="float32"), mtp=True)
    model = read_weights(found.declared, found.files)
    actual = runtime_logits(model, batch.tokens[0, span])
    np.testing.assert_allclose(actual[:, :-DRAFT_STEPS], expected[:, span[:-DRAFT_STEPS]], atol=EXACT, rtol=0)
