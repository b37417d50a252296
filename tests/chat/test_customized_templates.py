"""`--chat-template` and `--default-chat-template-kwargs`."""

import pytest

from glmjax.chat import Prompter
from glmjax.errors import InputError
from tests.support.servers import DEMO

TEMPLATE, HELLO = "{{ mood }}: {{ messages[0].content }}", [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("as_file", [False, True])
def test_a_conversations_own_arguments_come_before_the_defaults(tmp_path, as_file):
    (path := tmp_path / "mine.jinja").write_text(TEMPLATE)
    prompter = Prompter(DEMO)
    prompter.customize(str(path) if as_file else TEMPLATE, {"mood": "calm"})
    rendered = [prompter.render(HELLO, None, arguments) for arguments in (None, {"mood": None}, {"mood": "glad"})]
    assert rendered == ["calm: Hello", "calm: Hello", "glad: Hello"]


@pytest.mark.parametrize("off", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
@pytest.mark.parametrize("on", [{"enable_thinking": True}, {"reasoning_effort": "high"}])
def test_a_conversation_can_ask_for_the_reasoning_that_a_default_turns_off(off, on):
    prompter = Prompter(DEMO)
    prompter.customize(None, off)
    assert prompter.render(HELLO).endswith("</think>")
    assert prompter.render(HELLO, None, on).endswith("<think>")


@pytest.mark.parametrize(
    ("template", "defaults", "cause"),
    [
        ("no/such.jinja", None, "no/such.jinja"),
        ("{% if %}", None, "invalid at line 1"),
        (None, {"enable_thinking": "no"}, "default_chat_template_kwargs: enable_thinking must be"),
        (None, {"messages": []}, "cannot set messages"),
    ],
)
def test_a_mistake_shows_at_once(template, defaults, cause):
    with pytest.raises(InputError, match=cause):
        Prompter(DEMO).customize(template, defaults)
