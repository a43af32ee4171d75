"""Notes each host that a program names, and stops it from reaching any but loopback."""

import os
import sys
from pathlib import Path


def watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    with Path(os.environ["HOSTS_LOG"]).open("a") as log:
        print(host, file=log)
    if host != "127.0.0.1":
        raise OSError(f"{host} is not loopback")


sys.addaudithook(watch)
