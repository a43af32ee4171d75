"""Defines the exit codes, which follow the A2A project's CLI, and reports every error."""

import re
import sys
from enum import IntEnum

import typer

from moot_cli.output import note, one_line

PREFIX = "moot: "


class Exit(IntEnum):
    DONE = 0  # or waiting for input
    PROTOCOL = 1
    USAGE = 2
    IO = 3
    BAD_CARD = 4
    TIMEOUT = 5
    FAILED = 6
    REJECTED = 7
    CANCELED = 8
    HELD = 9
    INTERRUPTED = 130


def explain(error: Exception) -> Exit:
    """Print `error` as one line and give its exit code. A bug is raised again, to be seen whole."""
    from moot.protocol import errors

    text = str(error)
    match error:
        case typer.TyperException() if type(error).__name__ == "NoArgsIsHelpError":
            note(error.format_message())
            return Exit.USAGE
        case typer.TyperException():
            context = getattr(error, "ctx", None)
            path = context.command_path if context else "moot"
            code, text = Exit.USAGE, f"{error.format_message().rstrip('.')} (see `{path} --help`)"
        case errors.UsageError():
            # A service manager gives up at a mistake, so what may pass must not look like one.
            code = Exit.IO if error.is_transient else Exit.USAGE
        case errors.BadCard():
            code = Exit.BAD_CARD
        case errors.TimedOut():
            code = Exit.TIMEOUT
        case errors.Unavailable():
            code = Exit.IO
            if isinstance(error, errors.Untrusted) and re.search("issuer cert|self.signed", text):
                text += "; set MOOT_TLS_CA to its CA, which for a mesh is the gateway's tls/ca.crt"
        case errors.Unauthenticated():
            code, text = Exit.PROTOCOL, _with_remedy(text)
        case errors.MootError():
            code = Exit.PROTOCOL
        case UnicodeEncodeError() if re.search("[\udc80-\udcff]", "".join(sys.argv)):
            code, text = Exit.USAGE, "an option or argument is not UTF-8 text"
        case OSError():
            code = Exit.IO
            if error.filename:
                text = f"{error.filename}: {error.strerror}"
        case _:
            raise error
    note(PREFIX + one_line(text), style="red")
    return code


def _with_remedy(refusal: str) -> str:
    if "client certificate" in refusal:
        return f"{refusal}; set MOOT_TLS_CERT (`moot keys certificate NAME FILE` makes one)"
    if "`moot login" in refusal:
        return refusal
    if "`moot token" in refusal:
        return f"{refusal}; give --token"
    return f"{refusal}; give --token (`moot token NAME` makes one), or run `moot login`"
