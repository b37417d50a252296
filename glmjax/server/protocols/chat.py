"""`/v1/chat/completions`: replies to a conversation, with reasoning and tool calls set apart."""

import secrets
from typing import Any

from pydantic import Field

from glmjax.chat import Prompter, Tokenizer
from glmjax.chat.messages import normalize_tools
from glmjax.chat.parser import ReplyParser
from glmjax.chat.prompts import UnknownEffort
from glmjax.chat.reasoning import reply_params
from glmjax.chat.tool_calls.preview import CallPart
from glmjax.engine.completion import Delta
from glmjax.io.validation import Count
from glmjax.sampling.params import LogprobCount
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json
from glmjax.server.protocols.fields import GenerationFields, RequestFields
from glmjax.server.protocols.logprobs import chat_logprobs
from glmjax.server.protocols.task import GenerationTask


class ConversationFields(RequestFields):
    """What decides a chat prompt."""

    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True


class ChatFields(GenerationFields, ConversationFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    parallel_tool_calls: bool = True


def chat_task(fields: ChatFields, prompter: Prompter, max_model_len: int) -> GenerationTask:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    if len(limits := {fields.max_tokens, fields.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_tokens")
    params = fields.sampling_params(
        max_tokens=next(iter(limits), None), logprobs=fields.top_logprobs if fields.logprobs else None
    )
    prompt, tools, tokenizer = render(fields, prompter), offered_tools(fields), prompter.require_tokenizer()
    return GenerationTask(
        fields=fields,
        prompts=[prompter.encode(prompt, max_model_len)],
        params=reply_params(params, prompt),
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if fields.stream else "chat.completion",
        new_writer=lambda: _MessageWriter(fields, ReplyParser(prompt, tools), tokenizer),
    )


class _MessageWriter:
    def __init__(self, fields: ChatFields, parser: ReplyParser, tokenizer: Tokenizer) -> None:
        self._fields, self._parser, self._tokenizer = fields, parser, tokenizer
        self._opening: Json = {"role": "assistant", "content": ""}
        if not fields.stream:
            self._opening |= dict.fromkeys(["content", "reasoning", "reasoning_content"])

    def __call__(self, delta: Delta) -> Json:
        fields, parser = self._fields, self._parser
        part = parser.feed(delta.text, last=delta.finish_reason is not None, cut_off=self._is_cut_off(delta))
        parts = {
            "content": part.content,
            "reasoning": part.reasoning,
            "reasoning_content": part.reasoning,
            "tool_calls": [self._call(call) for call in part.calls if fields.parallel_tool_calls or call.index == 0],
        }
        message, self._opening = self._opening | {name: value for name, value in parts.items() if value}, {}
        are_calls_whole = parser.called_tools if fields.parallel_tool_calls else parser.whole_calls > 0
        called = delta.finish_reason == "stop" and are_calls_whole
        return {
            "delta" if fields.stream else "message": message,
            "logprobs": chat_logprobs(delta, self._tokenizer) if fields.logprobs else None,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }

    def _is_cut_off(self, delta: Delta) -> bool:
        """The model ends its turn with a token that has no text. Any other stop is the caller's."""
        if delta.finish_reason == "stop":
            return self._tokenizer.is_shown(delta.token_ids[-1])
        return delta.finish_reason is not None

    def _call(self, call: CallPart) -> Json:
        place: Json = {"index": call.index} if self._fields.stream else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def offered_tools(fields: ConversationFields) -> list[dict[str, Any]] | None:
    if fields.tool_choice not in ("auto", "none"):
        raise ApiError(400, 'tool_choice must be "auto" or "none": forcing a call is not supported', "tool_choice")
    tools = normalize_tools(fields.tools or [])
    for number, tool in enumerate(tools):
        if tool.get("function", tool).get("strict"):
            raise ApiError(400, f"tools[{number}] sets strict, but enforcing a schema is not supported", "tools")
    return tools if tools and fields.tool_choice == "auto" else None


def render(fields: ConversationFields, prompter: Prompter) -> str:
    arguments = {name: value for name, value in fields.chat_template_kwargs.items() if value is not None}
    for name in ("reasoning_effort", "add_generation_prompt"):
        if name in fields.model_fields_set and arguments.setdefault(name, value := getattr(fields, name)) != value:
            raise ApiError(400, f"{name} and chat_template_kwargs.{name} disagree", name)
    try:
        return prompter.render(fields.messages, offered_tools(fields), arguments)
    except UnknownEffort as error:
        raise ApiError(400, str(error), "reasoning_effort") from error
