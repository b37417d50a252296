"""Sharding files, and what programs make of them."""

import re
from collections import Counter

import jax
import numpy as np

from glmjax.model.parts.batch import Batch


def written(tmp_path, text):
    (tmp_path / "sharding.yaml").write_text(text)
    return tmp_path / "sharding.yaml"


def last_logprobs(model, token_ids):
    """A program that gives every rank the same prompt."""
    parts = token_ids * model.ranks, [len(token_ids)] * model.ranks, [0] * model.ranks, [range(3)] * model.ranks
    batch = Batch(*(np.array(part, np.int32) for part in parts), ranks=model.ranks)
    return jax.jit(
        lambda model: jax.nn.log_softmax(model.logits(model(jax.device_put(batch), model.new_cache(3))[0]))[-1]
    )


def collectives(lowered):
    return Counter(re.findall(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", lowered.compile().as_text()))
