"""A process that has imported Moot, and runs each `moot` command in a copy of itself.

A copy starts with no imports to do, and shares most of its memory with the others. It is an
ordinary process in every other way, with its own session, folder and environment.

A request is a message on the server's standard input that carries five descriptors: a file with
the command, a socket for the answers, and the three standard streams. The copy answers with its
process id, and the server later with the exit code. Only the copy reads the command, so one
service's variables never get into another's memory.
"""

import gc
import json
import os
import select
import socket
import ssl
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from moot_cli.main import build, main, skip_needless_work

ANSWER = struct.Struct("?i")  # whether it is the exit code, and that or else the process id

_DESCRIPTORS = 5


def serve(modules: Iterable[str]) -> None:
    """Import modules, and then fork on request. This returns only in a copy."""
    skip_needless_work()
    gc.disable()  # A collection leaves holes that the copies would fill, and so stop sharing.
    for module in modules:
        import_module(module)
    _warm_up()
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    children: dict[int, tuple[int, int]] = {}  # by pidfd: the process id and its socket
    watched = select.poll()
    watched.register(requests, select.POLLIN)
    while requests.fileno() >= 0 or children:
        for ready, _ in watched.poll():
            if ready in children:
                watched.unregister(ready)
                _report_exit(*children.pop(ready))
                os.close(ready)
            elif not (given := socket.recv_fds(requests, 1, _DESCRIPTORS)[1]):
                watched.unregister(ready)
                requests.close()
            elif pid := os.fork():
                command, answers, *streams = given
                _close([command, *streams])
                children[exited := os.pidfd_open(pid)] = pid, answers
                watched.register(exited, select.POLLIN)
            else:
                requests.close()
                _close([*children, *(answers for _, answers in children.values())])
                return _become(*given)
    os._exit(0)


def _warm_up() -> None:
    """Do here, once, the setting up that libraries leave until their first use."""
    from moot.protocol.wire.dialects import VERSIONS, dialect
    from moot.trust.keys import Key
    from moot.trust.tokens import sign

    root = build("serve")
    parent = root.make_context("moot", ["serve"], resilient_parsing=True)
    root.commands["serve"].make_context("serve", ["agent.py"], parent, resilient_parsing=True)
    sign(Key(), {})  # OpenSSL notices a fork, and seeds its random numbers again.
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for version in VERSIONS:
        dialect("GRPC", version)


def _report_exit(pid: int, answers: int) -> None:
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):  # Whoever asked may be gone.
        os.write(answers, ANSWER.pack(True, code))
    os.close(answers)


def _become(command: int, answers: int, *streams: int) -> None:
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    with os.fdopen(command) as file:
        name, arguments, folder, environment = json.load(file)
    with open("/proc/self/comm", "w") as title:  # noqa: PTH123
        title.write(name)  # The command line stays the server's, so this is what `top` shows.
    os.write(answers, ANSWER.pack(False, os.getpid()))
    _close([answers, *streams])
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    gc.enable()


def _close(descriptors: Iterable[int]) -> None:
    for each in descriptors:
        os.close(each)


if __name__ == "__main__":
    serve(sys.argv[1:])
    main()
