"""Stores transformers' greedy replies from a demo's dequantised weights: `python -m scripts.make_demo_answers [DEMO]`.

Run it again whenever that demo is retrained. It needs torch and transformers 5.27.
"""

import argparse
import json
from typing import Any
from unittest import mock

import torch
from transformers import AutoTokenizer

from glmjax.checkpoint.locate import locate
from scripts.oracle import load_oracle
from tests.support.checkpoints import DATA
from tests.support.models import demo_questions


def earliest_top_k(scores: torch.Tensor, k: int, dim: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    """Index scores often tie at zero. glmjax then takes the earliest, and torch promises no order."""
    values, indices = scores.sort(dim=dim, descending=True, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@mock.patch.object(torch.Tensor, "topk", earliest_top_k)
def greedy_reply(model: Any, prompt: list[int]) -> dict[str, Any]:
    output = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=100, output_logits=True, return_dict_in_generate=True
    )
    return {
        "prompt_token_ids": prompt,
        "greedy_token_ids": output.sequences[0, len(prompt) :].tolist(),
        "greedy_logprobs": [round(logits.log_softmax(-1).max().item(), 7) for logits in output.logits],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.make_demo_answers", description=__doc__)
    parser.add_argument("demo", nargs="?", default="demo", help="a demo's name or folder; NAME gives NAME-answers.json")
    folder = locate(parser.parse_args().demo).resolve()
    model, tokenizer = load_oracle(folder), AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer.apply_chat_template(demo_questions(8)[0], add_generation_prompt=True, return_dict=False)
    cases = ",\n".join(json.dumps(greedy_reply(model, prompt)) for prompt in prompts)
    (DATA / f"{folder.name}-answers.json").write_text(f'{{"cases": [\n{cases}\n]}}\n')


if __name__ == "__main__":
    main()
