"""What each route does. Work that grows with the request runs in a worker thread, off the event loop."""

import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from glmjax.engine.setup import Setup
from glmjax.sampling.params import SamplingParams, check_token_ids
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
from glmjax.server.protocols.task import GenerationTask
from glmjax.server.reply import GenerationResponse

_Fields = TypeVar("_Fields", bound=RequestFields)


class Routes:
    def __init__(self, setup: Setup, driver: Driver, options: ServerOptions, connections: Connections) -> None:
        self._setup, self._prompter, self._driver, self._options = setup, setup.prompter, driver, options
        self._created, self._max_model_len = int(time.time()), setup.sizes.max_model_len
        self._intake = Intake(options.max_body_bytes, connections)

    async def chat_completions(self, request: Request) -> Response:
        def make_task(body: Json, _: CheckConnected) -> GenerationTask:
            return chat_task(self._read(ChatFields, body), self._prompter, self._max_model_len)

        return await self._generate(request, make_task)

    async def completions(self, request: Request) -> Response:
        def make_task(body: Json, check_connected: CheckConnected) -> GenerationTask:
            def check(prompt: list[int], params: SamplingParams) -> None:
                check_connected()
                self._setup.check(prompt, params)

            fields = self._read(CompletionFields, body)
            return completion_task(fields, self._prompter, self._max_model_len, self._driver.max_sequences, check)

        return await self._generate(request, make_task)

    async def tokenize(self, request: Request) -> Response:
        def answer(body: Json, check_connected: CheckConnected) -> Response:
            if body.get("messages") is None:
                name, text = "prompt", self._read(TextFields, body).prompt
            else:
                name, text = "messages", render(self._read(ConversationFields, body).conversation(), self._prompter)
            check_count(name, len(text.encode(errors="ignore")), "bytes of text", max_text_bytes(self._max_model_len))
            check_connected()
            tokens = self._prompter.encode(text)
            check_connected()
            return json_response({"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens})

        return await self._intake.run(request, answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(body: Json, _: CheckConnected) -> Response:
            tokens, tokenizer = self._read(TokenFields, body).tokens, self._prompter.require_tokenizer()
            check_token_ids("tokens", tokens, tokenizer.size)
            return json_response({"prompt": tokenizer.spell(tokens)})

        return await self._intake.run(request, answer)

    async def models(self) -> Response:
        model = {
            "id": self._options.served_model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "glmjax",
            "max_model_len": self._max_model_len,
        }
        return json_response({"object": "list", "data": [model]})

    async def health(self) -> Response:
        self._driver.check_health()
        return Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._driver.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, make_task: Callable[[Json, CheckConnected], GenerationTask]
    ) -> Response:
        def prepare(body: Json, check_connected: CheckConnected) -> Response:
            driver.check_room(1)  # again, after its wait for a thread
            task, choices = make_task(body, check_connected), []
            check_sequences(len(task.prompts) * task.params.n, driver.max_sequences)
            for prompt in task.prompts:
                check_connected()
                choices += driver.prepare(prompt, task.params)
            job = Job(choices, sum(map(len, task.prompts)), arrival, every_step=task.stream)
            return GenerationResponse(task, job, driver, self._options.served_model_name)

        driver, arrival = self._driver, time.monotonic()
        driver.check_room(1)  # an overloaded server should not spend time on tokenising
        return await self._intake.run(request, prepare)

    def _read(self, kind: type[_Fields], body: Json) -> _Fields:
        fields, served = kind.read(body), self._options.served_model_name
        if fields.model not in (None, served):
            raise ApiError(404, f"the model {fields.model!r} does not exist; this server has {served!r}", "model")
        if isinstance(fields, ConversationFields):  # a template's time can grow with the square of their number
            check_count(
                "messages", len(fields.messages), "messages, more than the context has tokens", self._max_model_len
            )
        return fields
