"""A request's conversation to a prompt, refusing the options that the model cannot honour."""

from typing import Any

from glmjax.chat import Prompter
from glmjax.chat.messages import normalize_tools
from glmjax.chat.prompts import UnknownEffort
from glmjax.server.errors import ApiError
from glmjax.server.protocols.fields import ConversationFields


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
