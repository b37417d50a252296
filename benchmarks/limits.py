"""The host's time for each kind of input, at a usual size and at ten and a hundred times that. It needs no GPU."""

import argparse
import json
import random
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.report import figure, markdown_table
from glmjax.chat import Prompter
from glmjax.chat.parser import ReplyParser
from glmjax.checkpoint.locate import locate
from glmjax.engine.completion import Completion, CompletionWriter
from glmjax.engine.scheduling.pages import PagePool
from glmjax.engine.scheduling.ranks import Ranks
from glmjax.engine.scheduling.scheduler import Scheduler, Sequence
from glmjax.errors import InputError
from glmjax.io.records import read_records
from glmjax.sampling.params import SamplingParams
from glmjax.server.http.wire import parse_object
from glmjax.server.protocols.chat import ChatFields, chat_task

Work = Callable[[], object]
_NO_LIMIT = 2**30


def _words(count: int) -> str:
    generator = random.Random(count)
    return " ".join(f"apple={generator.randrange(1000)}" for _ in range(count))


def _tool(number: int) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool{number}", "parameters": parameters}}


def _calls(count: int) -> list[dict[str, Any]]:
    calls = [{"id": f"call{n}", "function": {"name": "tool0", "arguments": "{}"}} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _words(10)} for call in calls]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def workloads(prompter: Prompter, folder: Path) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """For each kind of input: its usual size, and what makes the work for a size."""
    tokenizer = prompter.require_tokenizer()

    def request(text: str = "Hi", after: Any = (), max_model_len: int = _NO_LIMIT, **fields: Any) -> Work:
        body = bytearray(json.dumps({"messages": [{"role": "user", "content": text}, *after], **fields}).encode())
        return lambda: chat_task(ChatFields.read(parse_object(body)), prompter, max_model_len)

    def refused(characters: int) -> Work:
        work = request(_words(characters // 10), max_model_len=1024)

        def refuse() -> None:
            try:
                work()
            except InputError:
                return
            raise AssertionError("the prompt was not refused")

        return refuse

    def reply(token_ids: list[int], stop: list[str]) -> Work:
        def write() -> None:
            writer = CompletionWriter(Completion(0, []), SamplingParams(stop=stop), _NO_LIMIT, [], tokenizer)
            parser = ReplyParser("", [_tool(0)])
            for token_id in token_ids:
                parser.feed(writer.extend([token_id], [0.0], []).text)

        return write

    def queue(count: int) -> Work:
        def add_and_cancel() -> None:
            sizes = {"page_size": 64, "max_sequences": 64, "token_budget": 8192, "drafts": 0, "prefix_caching": True}
            ranks = Ranks([Scheduler(PagePool(1024), **sizes) for _ in range(8)])  # type: ignore[arg-type]
            sequences = [Sequence([number] * 256, 512, request=number) for number in range(count)]
            for sequence in sequences:
                ranks.add(sequence)
            for sequence in reversed(sequences):
                ranks.remove(sequence)

        return add_and_cancel

    def file(count: int) -> Work:
        (path := folder / f"{count}.jsonl").write_text((json.dumps({"prompt": _words(50)}) + "\n") * count)
        return lambda: read_records(path)

    call = "<tool_call>tool0<arg_key>text</arg_key><arg_value>"
    letters = tokenizer.encode("a") * 2000
    return {
        "Characters in a message": (10_000, lambda n: request(_words(n // 10))),
        "The same, refused as too long": (100_000, refused),
        "Tool rounds in a conversation": (10, lambda n: request(after=_calls(1) * n)),
        "Parallel tool calls": (4, lambda n: request(after=_calls(n))),
        "Tools on offer": (10, lambda n: request(tools=[_tool(number) for number in range(n)])),
        "Words in a reply's tool call": (100, lambda n: reply(tokenizer.encode(call + _words(n)), [])),
        "Characters in each of 64 stop strings": (10, lambda n: reply(letters, [f"{'a' * n}<{i}" for i in range(64)])),
        "Sequences queued and cancelled, on 8 ranks": (40, queue),
        "Records in a file": (1000, file),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--model", default="demo", help="whose tokenizer and chat template to use")
    prompter, rows = Prompter(locate(parser.parse_args().model)), []
    with tempfile.TemporaryDirectory() as folder:
        for name, (usual, make) in workloads(prompter, Path(folder)).items():
            times = [min(timeit.repeat(make(usual * n), number=1, timer=time.process_time)) for n in (1, 10, 100)]
            rows.append([name, f"{usual:,}", *(figure(seconds * 1e3) for seconds in times)])
    print(markdown_table(("Input", "Usual size", "ms", "At 10x", "At 100x"), rows))


if __name__ == "__main__":
    main()
