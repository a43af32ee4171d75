"""Gets vectors from an endpoint that speaks OpenAI's embeddings API.

A server can change the model behind a name at any time. So each request also embeds one fixed
text, and the answer is used only if that text's vector is still what it was.
"""

import os
import time
import weakref
from collections.abc import Sequence
from urllib.parse import urlsplit

import httpx
import msgspec
import numpy as np

from moot.match.arrays import Floats, unit
from moot.protocol.errors import Unavailable, UsageError

_PROBE = "Is this the same model?"
_SAME = 0.99  # Servers' arithmetic varies a little from call to call.
_BATCH = 31  # With the probe, this is the most that some servers take.
_TIMEOUT = 5  # Seconds for a request, and one more for each text in it.
_FIRST_TIMEOUT = 60  # A server may load its model on the first request.
_PAUSE = 5  # Seconds for which calls fail at once, after one has failed.
_TOO_LONG = (400, 413, 422)
_SHORTEST_CUT = 250  # characters


class ModelChanged(Unavailable):
    """The endpoint serves another model than it did, whose vectors cannot be compared."""


class _Refused(Unavailable):
    """The endpoint answered with an error."""

    status = 0


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Answer(msgspec.Struct):
    data: list[_Embedding]


class Endpoint:
    """One model at one URL."""

    has_prompts = False

    def __init__(self, url: str, name: str, variable: str) -> None:
        self._name, self._variable = name, variable
        self._where = f"the embeddings endpoint at {urlsplit(url).netloc.rpartition('@')[2]}"
        key = os.environ.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{variable} has characters that a key cannot have")
        base = httpx.URL(url)
        self._url = base.copy_with(
            path=base.path.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        )
        self._http = httpx.Client(headers={"Authorization": f"Bearer {key}"} if key else {})
        weakref.finalize(self, self._http.close)
        self._paused_until, self._failure = 0.0, ""
        self._probe = self._post([_PROBE], _FIRST_TIMEOUT)[0]
        self.size = len(self._probe)
        # The probe's extremes tell models of one name apart, and are not moved by rounding.
        self.traits: object = [name, int(self._probe.argmax()), int(self._probe.argmin())]

    def vectors(self, texts: Sequence[str], *, queries: bool) -> Floats:
        """Return a row for each text, or raise Unavailable."""
        if time.monotonic() < self._paused_until:
            raise Unavailable(self._failure)
        batches = (texts[n : n + _BATCH] for n in range(0, len(texts), _BATCH))
        try:
            return np.concatenate([self._batch(each) for each in batches])
        except ModelChanged:
            raise
        except Unavailable as error:
            self._paused_until, self._failure = time.monotonic() + _PAUSE, str(error)
            raise

    def _batch(self, texts: Sequence[str]) -> Floats:
        try:
            # The API refuses an empty text.
            rows = self._post([_PROBE, *(each or " " for each in texts)], _TIMEOUT + len(texts))
        except _Refused as error:
            # Some servers refuse a text that is past the model's length, where others cut it.
            if error.status not in _TOO_LONG or max(map(len, texts)) <= _SHORTEST_CUT:
                raise
            if len(texts) > 1:
                return np.concatenate([self._batch([each]) for each in texts])
            return self._batch([texts[0][: len(texts[0]) // 2]])
        if rows.shape[1] != self.size or rows[0] @ self._probe < _SAME:
            raise ModelChanged(f"{self._where} has changed its model")
        return rows[1:]

    def _post(self, texts: list[str], timeout: float) -> Floats:
        request = {"model": self._name, "input": texts, "encoding_format": "float"}
        try:
            response = self._http.post(self._url, json=request, timeout=timeout)
        except httpx.HTTPError as error:
            raise Unavailable(f"{self._where} did not answer ({type(error).__name__})") from error
        if not response.is_success:
            # The body is left out, since it may repeat the key or a user's text.
            status = response.status_code
            hints = {401: self._variable, 403: self._variable, 404: "the URL and the model's name"}
            hint = f"; check {hints[status]}" if status in hints else ""
            refusal = _Refused(f"{self._where} answered {status} {response.reason_phrase}{hint}")
            refusal.status = status
            raise refusal
        try:
            data = msgspec.json.decode(response.content, type=_Answer).data
            rows = np.array([each.embedding for each in sorted(data, key=lambda e: e.index)])
        except (msgspec.DecodeError, ValueError) as error:
            raise Unavailable(f"{self._where} did not answer with vectors") from error
        if len(rows) != len(texts) or not rows[0].any():
            raise Unavailable(f"{self._where} did not give a vector for each text")
        return unit(rows)


def connect(model: str) -> Endpoint:
    """Connect to `openai:NAME` or `URL#NAME`, or raise UsageError."""
    if model.startswith("openai:"):
        url = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        name, variable = model.removeprefix("openai:"), "OPENAI_API_KEY"
    else:  # OpenAI's key is not sent to any other URL.
        (url, _, name), variable = model.partition("#"), "EMBEDDINGS_API_KEY"
    if not name:
        raise UsageError("search_model must name the model: openai:model or https://host/v1#model")
    try:
        return Endpoint(url, name, variable)
    except (httpx.InvalidURL, ValueError) as error:
        raise UsageError("the URL of the embeddings endpoint is malformed") from error
    except Unavailable as error:
        raise UsageError(str(error), is_transient=True) from error
