"""Who is asking."""

from msgspec import Struct

from moot.protocol.codec import dumps


class Caller(Struct, frozen=True, omit_defaults=True):
    """An authenticated identity. It is stored with each task, and never holds a credential."""

    issuer: str = ""
    subject: str = "anonymous"
    on_behalf_of: str = ""
    scopes: tuple[str, ...] = ()

    @property
    def is_agent(self) -> bool:
        return self.issuer == "agent"

    @property
    def user(self) -> str:
        """The person or program at the top of the chain of calls."""
        return self.on_behalf_of or self.subject

    @property
    def owner(self) -> str:
        """The key that this caller's tasks and contexts are stored under."""
        return dumps((self.issuer, self.subject, self.on_behalf_of)).decode()

    def __str__(self) -> str:
        return f"{self.subject} for {self.on_behalf_of}" if self.on_behalf_of else self.subject


ANONYMOUS = Caller()
