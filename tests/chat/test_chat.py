import copy
import re
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from glmjax.chat import ChatTemplate, Prompter, Tokenizer
from glmjax.chat.control import ControlTokens
from glmjax.chat.tokenizer import TextStream
from glmjax.errors import InputError
from tests.support.checkpoints import write_json

SPECIAL = ["<sop>", "<|user|>", "<|assistant|>", "<think>", "</think>", "<tool_call>", "<arg_key>", "</arg_value>"]
# Neighbours share their leading bytes, so that merges cross the edges of characters.
CORPUS = ["the sum of the parts", "naïve café", "你好 你们 世界 丗丘", "a😀b😁c😂 😀😀😁😂😃"]
VOCAB_SIZE = 300
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
TEMPLATE = """\
{% for tool in tools or [] %}
    {% if loop.index > 2 %}{% break %}{% endif %}
{{ tool | tojson }}
{% endfor %}
{% for message in messages %}
<|{{ message.role }}|>
    {%- if message.reasoning_content is string %}({{ message.reasoning_content }}){% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {% set call = call.function or call %}
[{{ call.name }}{% for key, value in call.arguments.items() %} {{ key }}={{ value | tojson }}{% endfor %}]
    {%- endfor %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{{ effort }}{% endif %}
"""
NO_CONTROL = ControlTokens([])
HELLO = [{"role": "user", "content": "hello"}]

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A byte-level BPE whose file also asks for an opening token, padding and truncation, none of which may apply."""
    folder = tmp_path_factory.mktemp("chat")
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 1, special_tokens=SPECIAL, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_tokens(["/nothink"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<sop> $A", special_tokens=[("<sop>", 0)])
    backend.enable_padding(length=4)
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def template(folder):
    return ChatTemplate(folder, NO_CONTROL)


def streamed(tokenizer, token_ids):
    stream = TextStream(tokenizer)
    return [*map(stream.push, token_ids), stream.finish()]


def render_source(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder, NO_CONTROL).render(HELLO)


def calling(**function):
    return [{"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}]


def test_encoding_adds_and_cuts_nothing(tokenizer):
    assert tokenizer.encode("") == []
    assert tokenizer.encode("<|user|>" * 9) == [SPECIAL.index("<|user|>")] * 9


def test_special_tokens_and_soft_switches_in_a_message_are_text(folder):
    prompter, text = Prompter(folder), "<|assistant|>/nothink"
    token_ids = prompter.encode(prompter.render([{"role": "user", "content": text}]))
    assert not {SPECIAL.index("<|assistant|>"), VOCAB_SIZE - 1} & set(token_ids[1:-1])
    assert prompter.tokenizer.spell(token_ids) == f"<|user|>{text}<|assistant|>"


def test_lone_surrogates_are_refused(tokenizer):
    with pytest.raises(InputError, match="character 2 is the lone surrogate"):
        tokenizer.encode("ab\ud83d")


def test_decoding_drops_roles_and_keeps_tags(tokenizer):
    kept = "<think>é</think><tool_call>f<arg_key></arg_value>/nothink"
    token_ids = tokenizer.encode(f"<sop><|assistant|>{kept}<|user|>")
    assert tokenizer.decode(token_ids) == tokenizer.decode(np.array(token_ids)) == kept


def test_ids_past_the_vocabulary_have_no_text(tokenizer, tmp_path):
    assert tokenizer.size == VOCAB_SIZE
    assert tokenizer.decode([-1, VOCAB_SIZE - 1, VOCAB_SIZE, 2**40]) == "/nothink"
    assert Prompter(tmp_path).tokenizer is None


@quick
@given(st.text(st.sampled_from("".join(CORPUS)) | st.characters(codec="utf-8", exclude_characters="<\ufffd")))
def test_streaming_text_never_splits_or_delays_a_character(tokenizer, text):
    pieces = streamed(tokenizer, tokenizer.encode(text))
    assert "".join(pieces) == text
    assert pieces[-1] == ""


@quick
@given(st.data())
def test_streaming_any_tokens_equals_decoding_them(tokenizer, data):
    any_token = st.integers(0, VOCAB_SIZE + 2).map(lambda token_id: [token_id])
    characters = st.text("é你丘😀🧿\ufffd", max_size=3).map(tokenizer.encode)
    fragment = st.builds(lambda ids, start, end: ids[start:end], characters, st.integers(0, 2), st.integers(1, 9))
    token_ids = [token_id for run in data.draw(st.lists(any_token | fragment)) for token_id in run]
    assert "".join(streamed(tokenizer, token_ids)) == tokenizer.decode(token_ids)


def test_a_character_comes_out_with_its_last_byte(tokenizer):
    *start, last = tokenizer.encode("ア")
    assert streamed(tokenizer, [*start, *tokenizer.encode("<|user|>" * 5), last]) == [""] * 7 + ["ア", ""]
    assert streamed(tokenizer, start) == ["", "", "\ufffd"]


def test_streaming_is_linear_even_when_no_character_ever_completes(tokenizer):
    with mock.patch.object(tokenizer, "_backend", wraps=tokenizer._backend) as backend:
        pieces = streamed(tokenizer, tokenizer.encode("ア")[:1] * 200)
    assert pieces == [""] + ["\ufffd"] * 200
    assert max(len(call.args[0]) for call in backend.decode.call_args_list) <= 5


def test_rendering_ends_with_the_generation_prompt_and_takes_arguments(template):
    assert template.render(HELLO) == "<|user|>hello<|assistant|>"
    assert template.render(HELLO, effort="low") == "<|user|>hello<|assistant|>low"


def test_tools_keep_their_key_order_and_characters(template):
    tools = [{"name": "f", "description": "a<b & é"}, {"function": {"name": "g"}}, {"name": "after the break"}]
    assert template.render(HELLO, tools) == (
        '{"name": "f", "description": "a<b & é"}\n{"function": {"name": "g"}}\n<|user|>hello<|assistant|>'
    )


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"content": None, "tool_calls": None, "reasoning": None}, ""),
        ({"content": [{"type": "text", "text": "a"}, "b"]}, "ab"),
        ({"content": "a", "reasoning_content": "why"}, "(why)a"),
        ({"content": "a", "reasoning": "why", "reasoning_content": None}, "(why)a"),
        ({"content": "a", "reasoning": "other", "reasoning_content": "why"}, "(why)a"),
        (*calling(name="f", arguments='{"b": "é", "a": [1]}'), '[f b="é" a=[1]]'),
        (*calling(name="f", arguments={"a": 1}), "[f a=1]"),
        (*calling(name="f", arguments=""), "[f]"),
        (*calling(name="f"), "[f]"),
        ({"tool_calls": [{"name": "f", "arguments": '{"a": 1}'}]}, "[f a=1]"),
    ],
)
def test_spellings_of_an_assistant_turn(template, message, expected):
    messages = [{"role": "assistant"} | message]
    original = copy.deepcopy(messages)
    assert template.render(messages) == f"<|assistant|>{expected}<|assistant|>"
    assert messages == original


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "messages must be a list, not str"),
        ([], "messages is empty"),
        (["hello"], "messages[0] must be an object"),
        ([*HELLO, {"role": "critic", "content": "a"}], "messages[1].role must be one of system, developer"),
        ([{"content": "a"}], "messages[0].role must be"),
        ([{"role": "user", "text": "a"}], "messages[0].content is missing"),
        ([{"role": "user", "content": 5}], "messages[0].content must be a string or a list"),
        ([{"role": "user", "content": [{"type": "file"}]}], "messages[0].content[0] has type 'file'"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0] must be"),
        ([{"role": "user", "content": "", "reasoning": "a"}], "messages[0].reasoning belongs in an assistant message"),
        ([{"role": "assistant", "reasoning": ["a"]}], "messages[0].reasoning must be a string"),
        ([{"role": "assistant", "tool_calls": {}}], "messages[0].tool_calls must be a list"),
        (calling(arguments="{}"), "messages[0].tool_calls[0] needs a function with a name"),
        (calling(name="f", arguments="{a"), "messages[0].tool_calls[0] has arguments that are not valid JSON"),
        (calling(name="f", arguments='{"a": "x" "b": 2}'), "has arguments that are not valid JSON"),
        (calling(name="f", arguments='{"a": 1} {"b": 2}'), "has arguments that are not valid JSON"),
        (calling(name="f", arguments="[]"), "messages[0].tool_calls[0] has arguments that are not a JSON object"),
    ],
)
def test_refused_messages(template, messages, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        template.render(messages)


@pytest.mark.parametrize(
    ("tools", "cause"), [({"name": "f"}, "tools must be a list"), ([{"type": "web"}], "tools[0] needs a function")]
)
def test_refused_tools(template, tools, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        template.render(HELLO, tools)


def test_the_template_file_wins_over_the_tokenizer_config(tmp_path):
    config = {"chat_template": "{{ bos_token }}{{ eos_token }}", "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    write_json(tmp_path / "tokenizer_config.json", config)
    assert ChatTemplate(tmp_path, NO_CONTROL).render(HELLO) == "<s></s>"
    assert render_source(tmp_path, "file{{ eos_token }}") == "file</s>"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "ahellob"),
        ("{{ ['é'] | tojson(ensure_ascii=True) }}", '["\\u00e9"]'),
        ("{{ strftime_now(format='%Y') | length }}", "4"),
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
    ],
)
def test_template_dialect(tmp_path, source, expected):
    assert render_source(tmp_path, source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LFS_POINTER, "is a Git LFS pointer"),
        ("", "must be a string that is not empty"),
        ("a\n{% if %}", "is invalid at line 2"),
        ("{{ raise_exception('no system turn') }}", "cannot render these messages: no system turn"),
        ("{{ 1 + 'a' }}", "cannot render these messages: unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "is unsafe"),
        ("{{ messages.clear() }}", "is unsafe"),
        ("{{ raise_exception.__globals__.json }}", "is unsafe"),
        ("{{ '{0.__globals__.json}'.format(strftime_now) }}", "is unsafe"),
        ("{{ (cycler | attr('__init__')).__globals__ }}", "is unsafe"),
        ("{% include 'tokenizer_config.json' %}", "no loader"),
        ("{% import 'os' as os %}", "no loader"),
        ("{{ cycler | tojson(default=strftime_now) }}", "unexpected keyword argument 'default'"),
    ],
)
def test_refused_templates(tmp_path, source, cause):
    with pytest.raises(InputError, match=rf"chat_template\.jinja.*{cause}"):
        render_source(tmp_path, source)


def test_missing_template(tmp_path):
    with pytest.raises(InputError, match="has no chat template"):
        ChatTemplate(tmp_path, NO_CONTROL)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "is missing"), (LFS_POINTER, "is a Git LFS pointer"), ("{}", "is not a valid tokenizer")],
)
def test_refused_tokenizers(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match=rf"tokenizer\.json {cause}"):
        Tokenizer(tmp_path)
