"""OpenAI's `/v1/chat/completions`: replies to a conversation, with reasoning and tool calls set apart."""

import secrets
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, Literal

from glmjax.chat import Prompter, Tokenizer
from glmjax.chat.constraints import read_tool_choice
from glmjax.chat.messages import normalize_tools
from glmjax.engine.completion import Delta
from glmjax.io.validation import Count
from glmjax.sampling.params import LogprobCount
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json
from glmjax.server.protocols.choices import ChoicesWriter
from glmjax.server.protocols.conversation import Conversation, JsonFormat, Tool, Turn, next_turn
from glmjax.server.protocols.events import Arguments, Call, End, ReplyReader, Text, Thought
from glmjax.server.protocols.fields import Fields, GenerationFields, TemplateFields, malformed
from glmjax.server.protocols.logprobs import chat_logprobs
from glmjax.server.protocols.task import GenerationTask


class _Thinking(Fields):
    """Z.ai's field."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    clear_thinking: bool | None = None


class ConversationFields(TemplateFields):
    """What decides a chat prompt."""

    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    reasoning_effort: str | None = None
    thinking: _Thinking = _Thinking()
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self) -> Conversation:
        tools = normalize_tools(self.tools or [])
        return Conversation(
            messages=self.messages,
            tools=[Tool(tool, strict=bool(tool.get("function", tool).get("strict"))) for tool in tools],
            tool_choice=read_tool_choice(self.tool_choice),
            template_arguments=self.template_arguments(
                reasoning_effort=self.reasoning_effort,
                enable_thinking=self.thinking.type and self.thinking.type != "disabled",
                clear_thinking=self.thinking.clear_thinking,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            ),
        )


class ChatFields(GenerationFields, ConversationFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    parallel_tool_calls: bool = True
    response_format: Json | None = None


def chat_task(fields: ChatFields, prompter: Prompter, max_model_len: int) -> GenerationTask:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    if len(limits := {fields.max_tokens, fields.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_tokens")
    conversation = replace(
        fields.conversation(),
        params=fields.sampling_params(
            max_tokens=next(iter(limits), None),
            logprobs=fields.top_logprobs if fields.logprobs else None,
            prompt_logprobs=fields.prompt_logprobs,
        ),
        parallel_calls=fields.parallel_tool_calls,
        response_format=_response_format(fields.response_format),
    )
    turn = next_turn(conversation, prompter, max_model_len)
    fields.check_repeats(len(turn.prompt))
    return GenerationTask(
        prompts=[turn.prompt],
        params=turn.params,
        new_writer=lambda model: _ChatWriter(fields, turn, prompter.require_tokenizer(), model),
        stream=fields.stream,
        user=fields.user,
        repeats_prompt=fields.repeats_prompt,
    )


def _response_format(given: Json | None) -> JsonFormat | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return JsonFormat()
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return JsonFormat(schema)
    raise malformed("response_format", "of the type text, json_object, or json_schema with json_schema.schema")


class _ChatWriter(ChoicesWriter):
    def __init__(self, fields: ChatFields, turn: Turn, tokenizer: Tokenizer, model: str) -> None:
        kind = "chat.completion.chunk" if fields.stream else "chat.completion"
        super().__init__(fields, "chatcmpl", kind, model, len(turn.prompt), tokenizer)
        self._fields: ChatFields = fields
        self._tokenizer: Tokenizer = tokenizer
        self._readers: dict[int, ReplyReader] = defaultdict(turn.new_reader)
        self._calls: Counter[int] = Counter()

    def choice(self, index: int, delta: Delta, *, is_first: bool) -> Json:
        fields, finish_reason = self._fields, None
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        if not fields.stream:
            message |= dict.fromkeys(["content", "reasoning", "reasoning_content"])
        for event in self._readers[index].read(delta):
            match event:
                case Thought(text):
                    message["reasoning"] = message["reasoning_content"] = text
                case Text(text):
                    message["content"] = (message.get("content") or "") + text
                case Call(name):
                    self._calls[index] += 1
                    call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    function = {"name": name, "arguments": ""}
                    message.setdefault("tool_calls", []).append(self._place(index) | call | {"function": function})
                case Arguments(text):
                    calls = message.setdefault("tool_calls", [self._place(index) | {"function": {}}])
                    calls[-1]["function"]["arguments"] = text
                case End():
                    finish_reason = event.reason
        return {
            "delta" if fields.stream else "message": message,
            "logprobs": chat_logprobs(delta, self._tokenizer) if fields.logprobs else None,
            "finish_reason": finish_reason,
        }

    def reply_extras(self, first: Delta) -> Json:
        return self.about_prompt(first)

    def usage(self) -> Json:
        reasoning_tokens = sum(reader.reasoning_tokens for reader in self._readers.values())
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def _place(self, index: int) -> Json:
        """Of a choice's latest call."""
        return {"index": self._calls[index] - 1} if self._fields.stream else {}
