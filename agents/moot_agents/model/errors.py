"""Says why a model gave no reply. Importing this module does not import a model's client."""


class ModelError(Exception):
    """A request to a model failed. If `retryable`, try again after at least `wait` seconds."""

    def __init__(self, reason: str, *, retryable: bool = False, wait: float = 0) -> None:
        super().__init__(reason)
        self.retryable = retryable
        self.wait = wait


# OpenAI's words for an unfinished reply, and those that other endpoints add.
_ENDINGS = {
    "content_filter": "the endpoint's content filter",
    **dict.fromkeys(
        ("length", "model_length", "max_tokens", "max_output_tokens"),
        "the limit on its output or its context",
    ),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource"), "an error at the endpoint"),
}


def cut_by(ending: object) -> str:
    """What cut a reply short, given the endpoint's word for how it ended. Empty if nothing did."""
    return _ENDINGS.get(str(ending).lower(), "")
