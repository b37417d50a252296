import json
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import glmjax
from glmjax import InputError
from glmjax.engine.sizing import bytes_per_page
from glmjax.parallel.sharding import Sharding
from tests.support.checkpoints import DATA
from tests.support.models import EXACT, abstract_rank, cases, edited_copy, exact_model
from tests.support.shardings import collectives, last_logprobs, written

# A file of format 1. It must open in every later release.
TWO_AXES = """
format_version: 1
mesh: {outer: 2, inner: 4}
axes: {heads: inner, mlp: [outer, inner], expert_mlp: outer, vocab: null}
"""


@pytest.mark.parametrize(("name", "devices"), [("single", 1), ("tp4", 4), ("tp8", 8), ("tp8-ep8", 8)])
def test_bundled_files_open_by_name_and_by_path(name, devices):
    by_name, by_path = Sharding.read(name), Sharding.read(Path(__file__).parents[2] / "configs" / f"{name}.yaml")
    assert by_name.device_count == by_name.layout().shards("heads") == devices
    assert (by_path.mesh, by_path.splits) == (by_name.mesh, by_name.splits)


@pytest.mark.slow
def test_a_mesh_of_two_axes_gives_the_same_answer(tmp_path):
    model = glmjax.load(DATA / "tiny-fp8", sharding=written(tmp_path, TWO_AXES), dtype="float32")
    case = cases("tiny-fp8")[3]
    actual = last_logprobs(model, case["prompt_token_ids"])(model)
    np.testing.assert_allclose(actual, case["last_logprobs"], atol=EXACT, rtol=0)


@pytest.mark.parametrize(
    ("sharding", "tokens", "indexers"),
    [("tp8", 3, 0), *(pytest.param(*x, marks=pytest.mark.slow) for x in [("tp8-ep8", 3, 0), ("tp8-heads", 130, 2)])],
)
def test_a_layer_takes_two_all_reduces_and_a_long_prompt_shares_out_its_index_queries(sharding, tokens, indexers):
    model = exact_model("tiny-mxfp4", sharding)
    bodies = sum(len(loop.body) for loop in model.loops)
    found = collectives(last_logprobs(model, [1] * tokens).lower(model))
    assert found == {"all-gather": 1 + indexers, "all-reduce": 1 + 2 * bodies}  # the head's; the embedding's


def test_data_parallel_ranks_hold_eight_times_the_tokens_in_the_same_memory():
    tensor, data = (abstract_rank("gfx950", sharding=name) for name in ("tp8", "dp8-ep8"))
    assert bytes_per_page(data) == bytes_per_page(tensor)
    latent = jax.device_put((model := exact_model("tiny-mxfp4", "dp8-ep8")).new_cache(2), model.cache_shardings).latent
    assert [shard.index[1] for shard in latent.data.addressable_shards] == [
        slice(n, n + 128) for n in range(0, 1024, 128)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["{dp: 8, tp: 1}", "{dp: 2, tp: 4}"])
def test_generate_spreads_any_batch_over_the_ranks(mesh, tmp_path):
    text = f"format_version: 1\nmesh: {mesh}\naxes: {{sequences: dp, heads: tp, vocab: tp, experts: [dp, tp]}}"
    model, chosen = (
        glmjax.load(DATA / "tiny-flash-mxfp4", sharding=written(tmp_path, text)),
        cases("tiny-flash-mxfp4")[:3],
    )
    lengths = [len(case["prompt_token_ids"]) for case in chosen]
    token_ids = [case["prompt_token_ids"] + [0] * (max(lengths) - n) for case, n in zip(chosen, lengths, strict=True)]
    out = glmjax.generate(
        model, token_ids, lengths, jax.random.key(0), max_new_tokens=8, temperature=0, stop_token_ids=()
    )
    assert out.token_ids.tolist() == [case["greedy_token_ids"] for case in chosen]
    np.testing.assert_allclose(out.logprobs, [case["greedy_logprobs"] for case in chosen], atol=EXACT, rtol=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mesh: {tp: 2}", "format_version is missing"),
        ("format_version: 2\nmesh: {tp: 2}", "format_version must be 1, not 2"),
        ("format_version: 1\nmesh: {tp: 0}", "mesh.tp must be an integer of at least 1, not 0"),
        ("format_version: 1\nmesh: [8]", "mesh must be a mapping"),
        ("format_version: 1\nmesh: {tp: 2}\naxes: {head: tp}", "unknown key head; the choices are heads, mlp"),
        ("format_version: 1\nmesh: {tp: 2}\naxes: {heads: dp}", r"axes.heads must name different mesh axes \(tp\)"),
        ("format_version: 1\nmesh: {tp: 2}", "no entry of axes uses the mesh axis tp"),
        ("format_version: 1\nmesh: {tp: 2}\naxes: {heads: tp, sequences: tp}", "sequences and axes.heads cannot both"),
        ("format_version: 1\nmesh: {a: 2}\naxes: {experts: a, expert_mlp: a}", "cannot both use the mesh axis a"),
        ("format_version: 1\nmesh: {ep: 3}\naxes: {experts: ep}", "splits experts 3 ways, .* n_routed_experts of 8"),
        ("format_version: 1\nmesh: {tp: 2", "line 2: this is not valid YAML"),
        ("format_version: 1\nmesh:\n\ttp: 2", "line 3: this is not valid YAML"),
        ("format_version: 1\nmesh: {tp: 2}\nMesh: {tp: 4}", "line 3: .* the key mesh stands twice"),
        ("format_version: 1\nmesh: {tp: 3}\naxes: {heads: tp}", "3 ways, .* num_attention_heads of 8"),
        ("format_version: 1\nmesh: {tp: 16}\naxes: {vocab: tp}", "needs 16 devices, but JAX sees 8"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        glmjax.load(DATA / "tiny-bf16", sharding=written(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [TWO_AXES.replace("\n", "\r\n\r\n"), TWO_AXES.upper(), TWO_AXES.title(), json.dumps(yaml.safe_load(TWO_AXES))],
    ids=["crlf", "upper", "title", "json"],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    clean = Sharding.read(path := written(tmp_path, TWO_AXES))
    path.write_bytes(text.encode(encoding))
    assert Sharding.read(path) == clean


def test_a_width_that_the_sharding_does_not_divide_is_named(tmp_path):
    with pytest.raises(InputError, match="moe_intermediate_size of 36"):
        glmjax.load(edited_copy("tiny-bf16", tmp_path, moe_intermediate_size=36), sharding="tp8")
