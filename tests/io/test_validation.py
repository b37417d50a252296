import dataclasses
import inspect
import re
import subprocess
import sys
from types import MappingProxyType

import numpy as np
import pytest

import glmjax
from glmjax import InputError, SamplingParams
from glmjax.cli.options import SAMPLING_FLAGS
from glmjax.engine.options import EngineOptions
from glmjax.sampling.sampler import OPTIONS
from glmjax.server.protocols.chat import ChatFields
from glmjax.server.protocols.completions import CompletionFields


def test_numpy_numbers_and_lists_become_plain_values():
    params = SamplingParams(n=np.int64(2), top_p=np.float32(0.5), temperature=1, stop="x", stop_token_ids=[3])
    values = [params.n, params.top_p, params.temperature, params.stop, params.stop_token_ids]
    assert repr(values) == "[2, 0.5, 1.0, ('x',), (3,)]"
    assert dataclasses.replace(params) == params


def test_any_mapping_configures_speculation():
    config = {"method": "mtp", "num_speculative_tokens": 3}
    options = EngineOptions(speculative_config=MappingProxyType(config))
    assert (options.speculative_config, options.drafts) == (config, 3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temperature", True, "a number of at least 0, not True"),
        ("temperature", float("inf"), "a number of at least 0, not inf"),
        ("temperature", 10**400, "a number of at least 0, not 1000"),
        ("top_p", float("nan"), "a number above 0 and at most 1, not nan"),
        ("presence_penalty", None, "a number from -2 to 2, not None"),
        ("n", "3", "an integer from 1 to 128, not '3'"),
        ("seed", 1.0, "an integer, not 1.0"),
        ("stop", ["a", ""], "a string or a list of strings, none of them empty, not ['a', '']"),
        ("stop_token_ids", 3, "a list of token ids, not 3"),
        ("ignore_eos", 1, "true or false, not 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_the_field_what_is_wanted_and_what_was_given(name, value, message):
    with pytest.raises(InputError, match="^" + re.escape(f"{name} must be {message}")):
        SamplingParams(**{name: value})


def test_every_interface_offers_each_of_the_samplers_options():
    keywords = inspect.signature(glmjax.generate).parameters
    for offered in (keywords, SAMPLING_FLAGS, ChatFields.model_fields, CompletionFields.model_fields):
        assert set(OPTIONS) <= set(offered)


def test_the_commands_start_without_pydantic():
    subprocess.run([sys.executable, "-c", "import sys, glmjax.cli; assert 'pydantic' not in sys.modules"], check=True)
