"""Why an attempt gave no reply. Apart from the endpoint, so that naming it imports no client."""


class Trouble(Exception):
    """`passing` trouble is worth another attempt, after at least `wait` seconds."""

    def __init__(self, reason: str, *, passing: bool = False, wait: float = 0) -> None:
        super().__init__(reason)
        self.passing = passing
        self.wait = wait
