"""Sends one request to the endpoint through pydantic-ai, and says what its failures mean."""

import logging
import re
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from json import JSONDecodeError
from ssl import SSLContext
from typing import Any, cast

import httpx2
from pydantic_ai import direct
from pydantic_ai import exceptions as failures
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent
from pydantic_ai.settings import ModelSettings

from moot.kit import UsageError, Variables, check_url, scrub, trace_headers
from moot_agents.model import ollama, providers, translation
from moot_agents.model.draft import Draft
from moot_agents.model.errors import ModelError
from moot_agents.model.options import EXAMPLE_URL, Api, ModelOptions

_CONNECT_TIMEOUT = 10
_LONGEST_QUOTE = 300
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)
# Helpful where they are understood, and dropped for an endpoint that refuses them.
_OPTIONAL = {
    "stream_options": re.compile("stream_options"),
    "response_format": re.compile(
        r"response_format|text\.format|output_(config\.)?format|response_(json_)?schema"
    ),
}
# The parameters of a chat completion that mean the same to the Responses API.
_PORTABLE = {
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "reasoning_effort"),
    *("parallel_tool_calls", "tool_choice", "user", "metadata", "service_tier", "store"),
}
_NO_TOOLS = re.compile("tools with reasoning_effort", re.IGNORECASE)
_CHAT_ONLY = re.compile("-(search|audio)")

# The library logs each request's URL, which may hold a key.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class Endpoint:
    """Where a model is served. Raises UsageError if a variable that the options name is not set."""

    def __init__(self, options: ModelOptions, tls: SSLContext | None) -> None:
        self._options, provider = options, providers.PROVIDERS[options.api or "chat"]
        self.name = Variables("name").fill(options.name)
        variables = Variables("its entry")
        self.url = variables.fill(options.url or provider.url).strip()
        check_url(self.url, "its entry", EXAMPLE_URL)
        url = httpx2.URL(self.url)
        # A provider's own variables are for its own endpoint, never for one that `url` names.
        source = options.key or ("" if options.url else provider.key)
        key = variables.fill_table({"key": source})["key"].strip()
        if source and not key:
            raise UsageError(f"its key, {source}, is empty; set the variable")
        keyed = {provider.header: provider.scheme + key} if key else {}
        self._headers = variables.fill_headers({**keyed, **options.headers})
        if url.userinfo:
            pair = b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {pair}"
        ambient = ("OpenAI-Organization", "OpenAI-Project") if options.url else ()
        self._unwanted = ("Authorization", provider.header, *ambient)
        self._query = url.params
        self._secrets = variables.secrets | {
            value for value in (url.password, *url.params.values()) if len(value) > 7
        }
        self.host, self.port = url.host, url.port or (443 if url.scheme == "https" else 80)
        self._address = url.netloc.decode()
        self._base = str(url.copy_with(query=None, userinfo=b"")).rstrip("/")
        self._http = httpx2.AsyncClient(
            verify=tls or True,
            timeout=httpx2.Timeout(options.timeout, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
            event_hooks={"request": [self._prepare], "response": [self._refuse_redirect]},
        )
        self._refused: set[str] = set()
        self._added: dict[str, Any] = {}
        self._is_ollama = False
        self._use(options.api or ("responses" if self._suits_responses() else "chat"))

    def _suits_responses(self) -> bool:
        return (
            f".{self.host}".endswith(".api.openai.com")
            and self._is_portable()
            and not _CHAT_ONLY.search(self.name)
        )

    def _is_portable(self) -> bool:
        given = self._options.parameters
        return given.keys() <= _PORTABLE and not isinstance(given.get("tool_choice"), dict)

    def _use(self, api: Api) -> None:
        self.api, self._model = api, providers.build(api, self.name, self._base, self._http)

    async def _prepare(self, request: httpx2.Request) -> None:
        """Give a request the entry's credentials and no others, whichever client made it."""
        for name in self._unwanted:
            request.headers.pop(name, None)
        for name, value in (trace_headers() | self._headers).items():
            request.headers[name] = value
        if self._query:
            request.url = request.url.copy_merge_params(self._query)

    async def _refuse_redirect(self, response: httpx2.Response) -> None:
        """Following a redirect would take the credentials to another host."""
        if response.is_redirect:
            raise ModelError(
                f"{self._address} redirected the request (HTTP {response.status_code}); check `url`"
            )

    def draft(self, request: dict[str, Any]) -> Draft:
        return Draft(request)

    async def texts(self, draft: Draft) -> AsyncGenerator[str]:
        """Send the draft's request, fill the draft, and yield its text. Raises ModelError."""
        window = await self._check_window(draft) if self._is_ollama else 0
        asked = False
        async with aclosing(self._pieces(draft)) as pieces:
            async for piece in pieces:
                if not (window or asked) and draft.details.get("fingerprint") == ollama.FINGERPRINT:
                    self._is_ollama = asked = True
                    window = await self._check_window(draft)
                yield draft.add(piece)
        if window or asked:
            ollama.check_usage(draft.prompt_tokens, draft.usage, window)

    async def _check_window(self, draft: Draft) -> int:
        window = await ollama.read_window(self._http, self._base, self.name)
        if window:  # Ollama reads no more than this, so an estimate must not charge more.
            draft.prompt_tokens = min(draft.prompt_tokens, window)
            ollama.check_prompt(draft.request, window)
        return window

    async def _pieces(self, draft: Draft) -> AsyncGenerator[object]:
        while True:
            state = self._state()
            try:
                messages, options = self._translated(draft.request)
                if not self._options.stream:
                    draft.source = await direct.model_request(self._model, messages, **options)
                    for part in draft.source.parts:
                        yield part
                    return
                async with direct.model_request_stream(self._model, messages, **options) as stream:
                    draft.source = stream
                    for part in stream.get().parts:  # A reply that came whole has no events.
                        yield part
                    async for event in stream:
                        if isinstance(event, PartStartEvent):
                            yield event.part
                        elif isinstance(event, PartDeltaEvent):
                            yield event.delta
                return
            except failures.ModelHTTPError as error:
                if state == self._state():  # Otherwise another request has just adapted.
                    self._adapt(error, draft.request)
                if draft.begun or state == self._state():
                    raise self._refusal(error) from None
            except Exception as error:  # The clients raise anything at a reply of the wrong shape.
                raise self._failure(error) from None

    def _translated(self, request: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        fields = {name: value for name, value in request.items() if name not in self._refused}
        messages = translation.messages(fields.pop("messages"), self._model.system)
        tools, schema = fields.pop("tools", ()), None
        if self.api == "chat":
            from openai import omit

            fields = dict.fromkeys(self._refused, omit) | (self._added if tools else {}) | fields
            if tools:
                fields.setdefault("tool_choice", omit)  # Not every endpoint knows the field.
        elif "json_schema" in fields.get("response_format", ()):
            wanted = fields.pop("response_format")["json_schema"]["schema"]
            # Anthropic's mode is always strict, and would close the schema's open objects.
            if self.api != "anthropic" and self._model.profile.get("supports_json_schema_output"):
                schema = wanted
        return messages, {
            "model_settings": cast(ModelSettings, translation.settings(fields, self.api)),
            "model_request_parameters": translation.parameters(tools, schema),
            "instrument": False,
        }

    def _state(self) -> object:
        return self.api, len(self._refused), len(self._added)

    def _adapt(self, error: failures.ModelHTTPError, request: dict[str, Any]) -> None:
        """Change later requests if a refusal says how they would be taken."""
        said, status = str(error.body), error.status_code
        if status in (400, 422):
            sent = {*request, "stream_options"}
            self._refused |= {
                n for n, words in _OPTIONAL.items() if n in sent and words.search(said)
            }
        # Newer OpenAI models take tools on chat completions only if they do not reason. Behind a
        # proxy the Responses API is tried first, since it keeps the reasoning.
        free = self._options.api is None and not self._suits_responses()
        if self.api == "chat" and status == 400 and _NO_TOOLS.search(said) and not self._added:
            self._added = {"reasoning_effort": "none"}
            if free and self._is_portable():
                self._use("responses")
        elif self.api == "responses" and status in (404, 405) and free:
            self._use("chat")

    def _failure(self, error: Exception) -> ModelError:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__ is not None:
            causes.append(causes[-1].__cause__)
        for cause in causes:
            if isinstance(cause, ModelError):
                return cause
        if any(isinstance(c, failures.ModelTimeoutError | httpx2.TimeoutException) for c in causes):
            return ModelError(f"{self._address} did not answer in time", retryable=True)
        match error:
            case failures.ModelConnectionError() | httpx2.TransportError():
                said = self.quote(next(filter(None, map(str, reversed(causes))), ""))
                return ModelError(f"the connection to {self._address} failed{said}", retryable=True)
            case failures.ModelEmptyResponseError():
                return ModelError("the stream ended early", retryable=True)
            case failures.UserError():
                return ModelError(f"the request does not suit it{self.quote(error)}")
            case failures.ModelInvalidResponseError():
                pass
            case failures.ModelAPIError():
                lasting = failures.ModelRequestRejectedError | failures.ModelQuotaExceededError
                return ModelError(
                    f"it reported an error{self.quote(_words(error.body) or error)}",
                    retryable=error.in_stream and not isinstance(error, lasting),
                )
        if any(isinstance(cause, JSONDecodeError) for cause in causes) and self._options.stream:
            return ModelError("its stream held something other than JSON", retryable=True)
        kind = "a chat completion" if self.api == "chat" else f"one of the {self.api} API"
        return ModelError(f"its reply is not {kind} ({type(error).__name__}); check `url`")

    def _refusal(self, error: failures.ModelHTTPError) -> ModelError:
        status, said = error.status_code, self.quote(_words(error.body))
        code, host = error.provider_error_code, self._address
        if status == 404 or code == "model_not_found":
            return ModelError(f"{host} does not know it{said}; check `name` and `url`")
        # The endpoint's own words are left out of these two: some quote part of the key.
        if status == 401 or isinstance(error, failures.ModelAuthenticationError):
            return ModelError(f"{host} refused the key (HTTP {status}); check `key`")
        if status == 403:
            return ModelError(f"{host} did not allow the request (HTTP 403){self.quote(code)}")
        too_long = isinstance(error, failures.ModelContextWindowExceededError)
        if too_long or (status < 429 and _TOO_LONG.search(f"{code} {said}")):
            return ModelError(f"the prompt is too long for it{said}; lower `context_tokens`")
        if status == 400 and "does not support tools" in said:
            return ModelError(
                f"it takes no tools{said}; choose a model that does, or set `agents = false` and "
                "give the agent no `mcp`"
            )
        retryable = status in (408, 409, 429) or (status >= 500 and status != 501)
        return ModelError(
            f"{host} answered HTTP {status}{said}",
            retryable=retryable and not isinstance(error, failures.ModelQuotaExceededError),
            wait=error.retry_after or 0,
        )

    def quote(self, words: object) -> str:
        text = scrub(str(words or ""), self._secrets)[:_LONGEST_QUOTE].rstrip(".")
        return f" ({text})" if text else ""


def _words(body: object) -> object:
    """The message in an error's body, however the endpoint wraps it. A web page has none."""
    if isinstance(body, list) and body:
        return _words(body[0])
    if isinstance(body, dict):
        if isinstance(body.get("loc"), list) and "msg" in body:  # FastAPI's, for a refused field
            return f"{'.'.join(map(str, body['loc']))}: {body['msg']}"
        return _words(next(filter(None, map(body.get, ("message", "error", "detail", "msg"))), ""))
    return "" if str(body).lstrip().startswith("<") else body
