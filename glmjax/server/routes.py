"""What each route does. Work that grows with the request runs in a worker thread, off the event loop."""

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from glmjax.chat.images.prompt import images_in
from glmjax.engine.setup import Setup
from glmjax.sampling.params import SamplingParams
from glmjax.sampling.token_ids import check_token_ids
from glmjax.server.driver import Driver, Job
from glmjax.server.errors import ApiError
from glmjax.server.http.connections import Connections
from glmjax.server.http.intake import CheckConnected, Intake
from glmjax.server.http.wire import Json, json_response
from glmjax.server.limits import check_count, check_sequences, max_text_bytes
from glmjax.server.options import ServerOptions
from glmjax.server.protocols.chat import ChatFields, ConversationFields, chat_task
from glmjax.server.protocols.completions import CompletionFields, completion_task
from glmjax.server.protocols.conversation import render
from glmjax.server.protocols.fields import RequestFields, TextFields, TokenFields
from glmjax.server.protocols.messages import MessagesFields, messages_task
from glmjax.server.protocols.responses import ResponsesFields, responses_task
from glmjax.server.protocols.task import GenerationTask
from glmjax.server.reply import GenerationResponse

_Fields = TypeVar("_Fields", bound=RequestFields)
_MakeTask = Callable[[Json, CheckConnected], GenerationTask]


class Routes:
    def __init__(self, setup: Setup, driver: Driver, options: ServerOptions, connections: Connections) -> None:
        self._setup, self._prompter, self._driver, self._options = setup, setup.prompter, driver, options
        self._created, self._max_model_len = int(time.time()), setup.sizes.max_model_len
        self._intake = Intake(options.max_body_bytes, connections)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, self._chat_task)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, self._completion_task)

    async def responses(self, request: Request) -> Response:
        return await self._generate(request, self._responses_task)

    async def messages(self, request: Request) -> Response:
        return await self._generate(request, self._messages_task)

    async def render_chat(self, request: Request) -> Response:
        return await self._render(request, self._chat_task)

    async def render_completions(self, request: Request) -> Response:
        return await self._render(request, self._completion_task, as_list=True)

    async def render_responses(self, request: Request) -> Response:
        return await self._render(request, self._responses_task)

    async def count_tokens(self, request: Request) -> Response:
        def answer(body: Json, check_connected: CheckConnected) -> Response:
            conversation = self._read(MessagesFields, body).conversation()
            text, salt = render(conversation, self._prompter, self._max_model_len), conversation.params.cache_salt
            return json_response({"input_tokens": len(self._tokens("messages", text, salt, check_connected))})

        return await self._intake.run(request, answer)

    async def tokenize(self, request: Request) -> Response:
        def answer(body: Json, check_connected: CheckConnected) -> Response:
            if body.get("messages") is None:
                name, text = "prompt", self._read(TextFields, body).prompt
            else:
                conversation = self._read(ConversationFields, body).conversation()
                name, text = "messages", render(conversation, self._prompter, self._max_model_len)
            tokens = self._tokens(name, text, secrets.token_hex(), check_connected)  # its images leave no trace
            return json_response({"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens})

        return await self._intake.run(request, answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(body: Json, _: CheckConnected) -> Response:
            tokens, tokenizer = self._read(TokenFields, body).tokens, self._prompter.require_tokenizer()
            check_token_ids("tokens", tokens, tokenizer.size)
            return json_response({"prompt": tokenizer.spell(tokens)})

        return await self._intake.run(request, answer)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._options.model_names)]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._card(name))

    async def reset_prefix_cache(self) -> Response:
        self._driver.reset_prefix_cache()
        return json_response({"success": True})

    async def health(self) -> Response:
        self._driver.check_health()
        return Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._driver.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _chat_task(self, body: Json, _: CheckConnected) -> GenerationTask:
        return chat_task(self._read(ChatFields, body), self._prompter, self._max_model_len)

    def _completion_task(self, body: Json, check_connected: CheckConnected) -> GenerationTask:
        def check(prompt: list[int], params: SamplingParams) -> None:
            check_connected()
            self._setup.check(prompt, params)

        fields = self._read(CompletionFields, body)
        return completion_task(fields, self._prompter, self._max_model_len, self._driver.max_sequences, check)

    def _responses_task(self, body: Json, _: CheckConnected) -> GenerationTask:
        return responses_task(self._read(ResponsesFields, body), self._prompter, self._max_model_len)

    def _messages_task(self, body: Json, _: CheckConnected) -> GenerationTask:
        return messages_task(self._read(MessagesFields, body), self._prompter, self._max_model_len)

    async def _render(self, request: Request, make_task: _MakeTask, *, as_list: bool = False) -> Response:
        """The prompts that a request would run. vllm-router chooses a replica by them."""

        def answer(body: Json, check_connected: CheckConnected) -> Response:
            task = make_task(body, check_connected)
            for prompt in task.prompts:
                self._setup.check(prompt, task.params)
            rendered = [{"token_ids": prompt} for prompt in task.prompts]
            return json_response(rendered if as_list else rendered[0])

        return await self._intake.run(request, answer)

    async def _generate(self, request: Request, make_task: _MakeTask) -> Response:
        def prepare(body: Json, check_connected: CheckConnected) -> Response:
            driver.check_room(1)  # again, after its wait for a thread
            task, choices = make_task(body, check_connected), []
            check_sequences(len(task.prompts) * task.params.n, driver.max_sequences)
            for prompt in task.prompts:
                check_connected()
                choices += driver.prepare(prompt, task.params)
            image_bytes = sum(image.held_bytes for prompt in task.prompts for image in images_in(prompt))
            job = Job(choices, sum(map(len, task.prompts)), arrival, task.stream, image_bytes)
            return GenerationResponse(task, job, driver, self._options.served_model_name)

        driver, arrival = self._driver, time.monotonic()
        driver.check_room(1)  # an overloaded server should not spend time on tokenising
        return await self._intake.run(request, prepare)

    def _tokens(self, name: str, text: str, salt: str | None, check_connected: CheckConnected) -> list[int]:
        check_count(name, len(text.encode(errors="ignore")), "bytes of text", max_text_bytes(self._max_model_len))
        check_connected()
        tokens = self._prompter.encode(text, salt=salt)
        check_connected()
        return tokens

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "glmjax"}
        return card | {"max_model_len": self._max_model_len}

    def _read(self, kind: type[_Fields], body: Json) -> _Fields:
        fields = kind.read(body)
        self._check_model(fields.model)
        return fields

    def _check_model(self, name: str | None) -> None:
        if name not in (None, *self._options.model_names):
            served = ", ".join(map(repr, self._options.model_names))
            raise ApiError(404, f"the model {name!r} does not exist; this server has {served}", "model")
