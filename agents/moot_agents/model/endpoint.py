"""One request to the endpoint, through the `openai` client, and what its failures mean."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

import httpx2
import msgspec
import openai

from moot.kit import UsageError, Variables, check_url, scrub, trace_headers
from moot_agents.model.errors import ModelError
from moot_agents.model.options import EXAMPLE_URL, ModelOptions

_DEFAULT_URL = "${OPENAI_BASE_URL:-https://api.openai.com/v1}"
_DEFAULT_KEY = "${OPENAI_API_KEY}"
_CONNECT_TIMEOUT = 10
_LONGEST_QUOTE = 300
# Helpful where they are understood, and dropped for an endpoint that refuses them.
_OPTIONAL = ("stream_options", "response_format")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)

# The library logs each request's URL, which may hold a key.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class Endpoint:
    """Raises UsageError if a variable that the options name is not set."""

    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._refused: set[str] = set()
        self.name = Variables("name").fill(options.name)
        variables = Variables("its entry")
        self.url = variables.fill(options.url or _DEFAULT_URL).strip()
        check_url(self.url, "its entry", EXAMPLE_URL)
        # OpenAI's own variables are for OpenAI's own endpoint, never for one that `url` names.
        source = options.key or ("" if options.url else _DEFAULT_KEY)
        key = variables.fill_table({"key": source})["key"].strip()
        if source and not key:
            raise UsageError(f"its key, {source}, is empty; set the variable")
        bearer = {"Authorization": f"Bearer {key}"} if key else {}
        given = variables.fill_headers({**bearer, **options.headers})
        ambient = ("OpenAI-Organization", "OpenAI-Project") if options.url else ()
        unset = {"Authorization", *ambient} - {name.title() for name in given}
        self._headers: dict[str, Any] = {**dict.fromkeys(unset, openai.omit), **given}
        url = httpx2.URL(self.url)
        self._host = url.netloc.decode()
        self._secrets = variables.secrets | {
            value for value in (url.password, *url.params.values()) if len(value) > 7
        }
        self._client = openai.AsyncOpenAI(
            api_key="unused",
            base_url=url.copy_with(query=None),
            default_query=dict(url.params),
            max_retries=0,
            timeout=httpx2.Timeout(options.timeout, connect=_CONNECT_TIMEOUT),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self.loop: asyncio.AbstractEventLoop | None = None

    async def chunks(self, request: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """The reply's chunks as JSON values. Raises ModelError."""
        try:
            async with await self._open(request) as stream:
                if "text/event-stream" not in stream.response.headers.get("content-type", ""):
                    yield self._whole(await stream.response.aread())
                    return
                async for chunk in stream:
                    yield chunk
        except openai.APIStatusError as error:
            raise self._refusal(error) from None
        except (openai.APITimeoutError, httpx2.TimeoutException):
            raise ModelError(f"{self._host} did not answer in time", retryable=True) from None
        except (openai.APIConnectionError, httpx2.TransportError) as error:
            cause = self.quote(error.__cause__ or error)
            raise ModelError(
                f"the connection to {self._host} failed{cause}", retryable=True
            ) from None
        except openai.APIError as error:
            raise ModelError(f"it reported an error{self.quote(error)}", retryable=True) from None
        except ValueError:
            raise ModelError("its stream held something other than JSON", retryable=True) from None

    async def _open(self, request: Mapping[str, Any]) -> openai.AsyncStream[object]:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = {**(streaming if self._options.stream else {}), **request, "model": self.name}
        while True:
            body = {name: value for name, value in body.items() if name not in self._refused}
            try:
                return await self._client.post(
                    "/chat/completions",
                    body=body,
                    options={"headers": {**trace_headers(), **self._headers}},
                    cast_to=object,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                named = {name for name in _OPTIONAL if name in body and name in error.message}
                if not named:
                    raise
                self._refused |= named

    def _whole(self, raw: bytes) -> Any:
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(raw)
            if isinstance(value, dict) and value.get("choices"):
                return value
            if isinstance(value, dict) and value.get("error"):
                raise ModelError(f"it reported an error{self.quote(_words(value))}")
        raise ModelError(f"{self._host} did not answer with a chat completion; check `url`")

    def _refusal(self, error: openai.APIStatusError) -> ModelError:
        status, said = error.status_code, self.quote(_words(error.body))
        if status in (401, 403):
            # The endpoint's own words are left out: some quote part of the key.
            return ModelError(f"{self._host} refused the key (HTTP {status}); check `key`")
        if status == 404 or error.code == "model_not_found":
            return ModelError(f"{self._host} does not know it{said}; check `name` and `url`")
        if status < 400:
            return ModelError(f"{self._host} redirected the request (HTTP {status}); check `url`")
        if status < 429 and _TOO_LONG.search(f"{error.code} {said}"):
            return ModelError(f"the prompt is too long for it{said}; lower `context_tokens`")
        retryable = status in (408, 409, 429) or (status >= 500 and status != 501)
        return ModelError(
            f"{self._host} answered HTTP {status}{said}",
            retryable=retryable and error.code != "insufficient_quota",
            wait=_retry_after(error.response.headers),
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


def _retry_after(headers: Mapping[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time()
    return 0
