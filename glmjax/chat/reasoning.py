"""Where a reply's reasoning ends, and its answer and stop strings begin."""

import dataclasses

from glmjax.chat.control import ChatPrompt
from glmjax.chat.tags import END_THINK, THINK
from glmjax.sampling.params import ReplyParams, SamplingParams


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def reply_params(params: SamplingParams, prompt: str) -> ReplyParams:
    """For the reply to a prompt that the chat template has written."""
    options = {field.name: getattr(params, field.name) for field in dataclasses.fields(SamplingParams)}
    return ReplyParams(**options, begins_in_reasoning=opens_reasoning(prompt))


def params_for_prompt(params: SamplingParams, prompt: object) -> SamplingParams:
    """A reply's, if the chat template wrote the prompt."""
    is_new_reply = isinstance(prompt, ChatPrompt) and not isinstance(params, ReplyParams)
    return reply_params(params, str(prompt)) if is_new_reply else params


def split_reasoning(text: str, *, begins_in_reasoning: bool) -> tuple[str, str]:
    """A whole reply's reasoning and content, without the tags. Reasoning that never closes leaves no content."""
    follower = Reasoning(begins_in_reasoning or END_THINK in text)
    reasoning, content = follower.split(text)
    return reasoning.lstrip().removeprefix(THINK).removesuffix(END_THINK), content + follower.finish()


class Reasoning:
    """Follows a reply up to where its answer starts."""

    def __init__(self, begun: bool) -> None:
        self._awaited: str | None = END_THINK if begun else THINK
        self._tail = ""  # what may yet turn out to begin that tag

    @property
    def is_open(self) -> bool:
        return self._awaited == END_THINK

    @property
    def is_over(self) -> bool:
        return self._awaited is None

    def close(self) -> None:
        self._awaited, self._tail = None, ""

    def split(self, text: str) -> tuple[str, str]:
        """The next text as reasoning, and as answer. What may yet open the reasoning is held back."""
        if self._awaited == THINK:
            text, self._tail = self._tail + text, ""
            if text.lstrip().startswith(THINK):
                self._awaited = END_THINK
            elif THINK.startswith(text.lstrip()):
                text, self._tail = "", text
            else:
                self._awaited = None
        if not self.is_open:
            return "", text
        seen = self._tail + text
        if END_THINK not in seen:
            self._tail = seen[-len(END_THINK) :]
            return text, ""
        end = seen.index(END_THINK) + len(END_THINK) - len(self._tail)
        self.close()
        return text[:end], text[end:]

    def finish(self) -> str:
        """The text still held back."""
        return self._tail if self._awaited == THINK else ""
