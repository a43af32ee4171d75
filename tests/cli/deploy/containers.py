"""Runs what a Compose file or a pod names, word for word, with no container engine.

A container is a host with this machine's programs in place of an image's, a read-only root, and
only the files that it mounts. It runs as root, since this Python may be nobody else's to read.
"""

import re
import shutil
import sys
from glob import glob
from pathlib import Path

import pytest

from tests.cli.deploy.hosts import PATH, tool
from tests.support.services import ROOT

_HIDDEN = ("/var/lib", "/srv", "/run")
_PREPARE = f"""
    for each in {" ".join(_HIDDEN)}; do mount -t tmpfs -o mode=755 none $each; done
    mkdir -p /var/lib/moot/tls /srv/mesh
    cp -r "$1"/. /srv/mesh
    shift
    while [ $# -gt 0 ]; do
        if [ -d "$1" ]; then mkdir -p "$2"; else mkdir -p "$(dirname "$2")"; touch "$2"; fi
        mount --bind "$1" "$2"; mount -o remount,bind,ro "$2"
        shift 2
    done
    mount --bind /tmp /tmp; mount -o remount,bind,ro /srv; mount -o remount,bind,ro /
"""
# What the official image does before it runs its command.
_POSTGRES = """
    export PGDATA=${PGDATA:-/var/lib/postgresql/data}
    install -d -o postgres -m 700 "$PGDATA" /run/postgresql
    echo "${POSTGRES_PASSWORD:-$(cat "$POSTGRES_PASSWORD_FILE")}" > /run/postgresql/password
    become="setpriv --reuid=postgres --regid=postgres --clear-groups --pdeathsig=QUIT"
    $become initdb -U postgres -A scram-sha-256 --pwfile=/run/postgresql/password -E UTF8 \
        --no-locale --no-sync
    echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
    exec $become "$@" -c listen_addresses='*'
"""


def container(network, hostname, *, known_as="", project, env, mounts):
    """`mounts` gives each place its file or folder."""
    if any(str(path).startswith(_HIDDEN) for path in (ROOT, sys.base_prefix, network.folder)):
        pytest.skip(f"a container would hide the checkout, which is under one of {_HIDDEN}")
    host = network.host(hostname, known_as)
    pairs = [word for place, source in mounts.items() for word in (source, place)]
    host.run("sh", "-ec", _PREPARE, "-", project, *pairs)
    places = ":".join([*glob("/usr/lib/postgresql/*/bin"), PATH])  # noqa: PTH207
    host.env = {**_image_env(), "PATH": f"{Path(tool('initdb', places)).parent}:{PATH}", **env}
    host.cwd = "/srv/mesh"
    return host


def _image_env():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    declared = " ".join(re.findall(r"^ENV (.*?[^\\])$", dockerfile, re.M | re.S))
    return dict(re.findall(r"(\w+)=(\S+)", declared))


def start_postgres(host, command):
    host.start("sh", "-ec", _POSTGRES, "-", *command).wait_for("ready to accept connections")


def example(folder):
    return shutil.copytree(ROOT / "deploy/example", folder / "example")
