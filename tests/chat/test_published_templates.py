"""GLM's published chat templates, which ship in the trl wheel, with transformers' rendering as the oracle."""

import copy
import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from glmjax.chat import Prompter
from glmjax.chat.parser import ReplyParser
from glmjax.errors import InputError

TRL = importlib.util.find_spec("trl")  # not imported: that needs torch
if TRL is None:
    pytest.skip("the templates come with trl: pip install --no-deps trl", allow_module_level=True)
transformers = pytest.importorskip("transformers", reason="transformers is the oracle")

TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/glm5*.jinja"))
DEMO = Path(__file__).parents[2] / "glmjax/demos/demo"
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}, "days": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b>天气</b>", "parameters": PARAMETERS}}]
ARGUMENTS = [{"town": "42", "days": [1, "é"]}, {"town": 'a "b"\nc'}]
QUESTION = {"role": "user", "content": "Will it rain?"}
CALLING = {
    "role": "assistant",
    "content": "One moment.",
    "reasoning_content": "I should look.",
    "tool_calls": [
        {"id": f"call_{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for number, arguments in enumerate(ARGUMENTS)
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{number}", "content": f"{number} mm"} for number in (0, 1)]
CONVERSATIONS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    [QUESTION, CALLING, *RESULTS],
    [QUESTION, CALLING, *RESULTS, {"role": "assistant", "content": "<think>Wet.</think>Yes."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "a < b", "thinking": "Look."}, *RESULTS[:1]],
    [QUESTION, {"role": "assistant", "content": "Wet.</think>Yes [1].", "tool_calls": None}, *RESULTS[:1]],
]
SWITCHES = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": True, "clear_thinking": False},
    {"clear_thinking": True},
]
EFFORTS = {"glm5": [], "glm5_1": [], "glm5_2": ["high"]}  # the others know low and high


@pytest.fixture(
    scope="module", params=[path for path in TEMPLATES if "training" not in path.stem], ids=lambda p: p.stem
)
def template(request):
    return request.param


@pytest.fixture(scope="module")
def prompter(template, tmp_path_factory):
    folder = tmp_path_factory.mktemp(template.stem)
    shutil.copy(DEMO / "tokenizer.json", folder)
    shutil.copy(template, folder / "chat_template.jinja")
    return Prompter(folder)


@pytest.fixture(scope="module")
def oracle():
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(DEMO / "tokenizer.json"))


def as_clients_send(messages):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


def test_trl_has_each_generation():
    assert {"glm5", "glm5_1", "glm5_2", "glm5_3", "glm5_3_flash"} <= {path.stem for path in TEMPLATES}


def test_prompts_equal_those_of_transformers(template, prompter, oracle):
    common = {
        "chat_template": template.read_text(encoding="utf-8"),
        "add_generation_prompt": True,
        "return_dict": False,
    }
    efforts = [{"reasoning_effort": each} for each in EFFORTS.get(template.stem, ["low", "high"])]
    for messages in CONVERSATIONS:
        for tools in (None, TOOLS):
            for switches in SWITCHES + efforts:
                expected = oracle.apply_chat_template(messages, tools, **common, **switches)
                if switches.get("enable_thinking") is False and template.stem not in EFFORTS:
                    expected += prompter.encode("</think>")
                assert prompter.encode(prompter.render(as_clients_send(messages), tools, switches)) == expected


def test_results_reach_the_prompt_in_the_order_of_their_calls(prompter):
    assert prompter.render([QUESTION, CALLING, *RESULTS[::-1]]) == prompter.render([QUESTION, CALLING, *RESULTS])


def test_only_the_template_writes_control_tokens(prompter, oracle):
    def controls(text):
        call = {"id": text, "function": {"name": text, "arguments": {text: text, "more": [text]}}}
        messages = [
            *({"role": role, "content": text} for role in ("system", "user")),
            {"role": "assistant", "content": f"<think>Hm.</think>{text}", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        token_ids = prompter.encode(prompter.render(messages, [{"name": text, "description": text}]))
        assert prompter.tokenizer.spell(token_ids).count(text) == 10
        return [each for each in token_ids if each in oracle.added_tokens_decoder]

    assert controls("".join(oracle.get_added_vocab())) == controls("plain words")


def test_the_parser_starts_where_the_prompt_ends(prompter):
    for switches in SWITCHES:
        thinks = switches.get("enable_thinking", True)
        part = ReplyParser(prompter.render([QUESTION], None, switches)).feed("First words")
        assert (part.reasoning, part.content) == (("First words", "") if thinks else ("", "First words"))


def test_the_parser_reads_back_a_turn_that_the_template_wrote(prompter):
    prompt = prompter.render([QUESTION], TOOLS)
    turn = prompter.render([QUESTION, CALLING], TOOLS, {"add_generation_prompt": False}).removeprefix(prompt)
    part = ReplyParser(prompt, TOOLS).feed(turn, last=True)
    assert (part.reasoning, part.content.strip()) == ("I should look.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in part.calls] == [("weather", each) for each in ARGUMENTS]


def test_both_spellings_of_earlier_reasoning_reach_the_prompt(prompter):
    old, new = (
        prompter.render([QUESTION, {"role": "assistant", name: "I should look."}, *RESULTS])
        for name in ("reasoning_content", "reasoning")
    )
    assert old == new
    assert "<think>I should look.</think>" in new


@pytest.mark.parametrize("effort", ["minimal", "low", "medium", "high", "xhigh"])
def test_an_effort_becomes_the_nearest_that_the_template_knows(template, prompter, effort):
    known = EFFORTS.get(template.stem, ["low", "high"])
    nearest = {"minimal": known[:1], "low": known[:1], "medium": known[-1:], "high": known[-1:], "xhigh": []}[effort]
    prompt = prompter.render_question("Hi", effort)
    if nearest:
        assert f"Reasoning Effort: {nearest[0].capitalize()}" in prompt
    else:
        assert prompt == prompter.render_question("Hi")


@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_image_is_mentioned_in_words_or_refused(template, prompter, role):
    messages = [QUESTION, CALLING, {"role": role, "content": ["See", {"type": "image_url", "image_url": {"url": "x"}}]}]
    if template.stem.startswith(("glm5_2", "glm5_3")) and "flash" not in template.stem:
        assert "See<reminder>You are unable to process this image" in prompter.render(messages)
    else:
        with pytest.raises(InputError, match=r"messages\[2\] has a part of type 'image_url'"):
            prompter.render(messages)


def test_a_final_message_is_continued_as_by_transformers(template, prompter, oracle):
    messages = [QUESTION, {"role": "assistant", "content": "It will", "reasoning_content": "Clouds."}]
    source, options = template.read_text(), {"continue_final_message": True}
    expected = oracle.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
    assert prompter.render(messages, None, options) == expected
