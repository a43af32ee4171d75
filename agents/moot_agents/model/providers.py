"""Builds pydantic-ai's model for each API. Only the client of the API in use is imported."""

from typing import NamedTuple

import httpx2
from pydantic_ai.models import Model

from moot_agents.model.options import Api

# The endpoint puts the real key on each request. With none, a client would read a variable.
_KEY = "unused"


class Provider(NamedTuple):
    """The URL and the key of an entry that names no `url`, and the header that takes a key."""

    url: str
    key: str
    header: str
    scheme: str = ""


_OPENAI = Provider(
    "${OPENAI_BASE_URL:-https://api.openai.com/v1}", "${OPENAI_API_KEY}", "Authorization", "Bearer "
)
PROVIDERS: dict[Api, Provider] = {
    "chat": _OPENAI,
    "responses": _OPENAI,
    "anthropic": Provider(
        "${ANTHROPIC_BASE_URL:-https://api.anthropic.com}", "${ANTHROPIC_API_KEY}", "X-Api-Key"
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com", "${GEMINI_API_KEY}", "X-Goog-Api-Key"
    ),
}


def build(api: Api, name: str, url: str, http: httpx2.AsyncClient) -> Model:
    """Return a model whose client never retries, since Moot does that within the task's limits."""
    if api == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        claude = AsyncAnthropic(
            api_key=_KEY,
            base_url=url.removesuffix("/v1"),
            http_client=http,
            timeout=http.timeout,
            max_retries=0,
        )
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=claude))
    if api == "gemini":
        from google.genai.types import HttpRetryOptions
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        google = GoogleProvider(
            api_key=_KEY,
            base_url=url.removesuffix("/v1beta"),
            http_client=http,
            retry_options=HttpRetryOptions(attempts=1),
        )
        return GoogleModel(name, provider=google)
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from moot_agents.model.chat import ChatModel

    client = AsyncOpenAI(
        api_key=_KEY, base_url=url, http_client=http, timeout=http.timeout, max_retries=0
    )
    if api == "chat":
        return ChatModel(name, client)
    return OpenAIResponsesModel(name, provider=OpenAIProvider(openai_client=client))
