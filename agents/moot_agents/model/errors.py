"""Says why a model gave no reply. Importing this module does not import a model's client."""

import re


class ModelError(Exception):
    """A request to a model failed. If `retryable`, try again after at least `wait` seconds."""

    def __init__(self, reason: str, *, retryable: bool = False, wait: float = 0) -> None:
        super().__init__(reason)
        self.retryable = retryable
        self.wait = wait


class SmallWindow(ModelError):
    """The endpoint would silently cut a prompt of more than `room` tokens."""

    def __init__(self, reason: str, room: int) -> None:
        super().__init__(reason)
        self.room = room


# The words for a finished reply, from OpenAI, Anthropic, Gemini, Cohere, Together and TGI.
# LangChain joins the words of a stream's chunks, so one can come twice.
_FINISHED = re.compile(
    "(stop|stop_sequence|end_turn|eos|eos_token|completed?|tool_calls?|tool_use|function_call)*"
)
_CAUSES = {
    "the endpoint's content filter": ("content_filter", "refusal", "safety", "recitation"),
    "the limit on its output or its context": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "model_context_window_exceeded",
    ),
    "an error at the endpoint": ("error", "abort", "insufficient_system_resource"),
}


def cut_by(ending: object) -> str:
    """Return what cut a reply short, given the endpoint's word for how it ended.

    The result is empty only if there is no word, or the word is known to mean a finished reply.
    """
    word = str(ending or "").lower()
    if _FINISHED.fullmatch(word):
        return ""
    for cause, words in _CAUSES.items():
        if word.partition(":")[0] in words:
            return cause
    return f"the endpoint, which gave the reason {str(ending)[:80]!r}"
