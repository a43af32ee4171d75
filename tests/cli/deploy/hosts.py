"""Hosts made of namespaces, on a switch of their own. Nothing of the real machine is changed.

Each namespace is held by a process that reads a pipe, so all of it goes when the test does,
however that ends.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.command import until
from tests.support.services import ROOT

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
BASE = {"PATH": PATH, "MOOT_SEARCH_MODEL": "none", "MOOT_PARENT_PIPE": "1"}
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc"]


def tool(name, path=PATH):
    """A program that CI must have."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".venvs/tools/bin"), path]))
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing")


class Host:
    def __init__(self, network, address=""):
        self._network, self.address, self.env, self.cwd = network, address, {}, network.folder
        command = [*_UNSHARE, "sh", "-c", "echo; exec cat"]
        holder = network.own(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        if not holder.stdout.readline():
            pytest.skip(f"namespaces cannot be made here: {holder.stderr.read().decode()}")
        self.pid = holder.pid

    def _enter(self, command):
        enter = ["nsenter", f"--target={self.pid}", *_UNSHARE[1:], "env", "-C", self.cwd]
        return [str(word) for word in (*enter, *command)]

    def attempt(self, *command, stdin="", **env):
        env = BASE | self.env | env
        return subprocess.run(
            self._enter(command), env=env, input=stdin, capture_output=True, text=True, timeout=120
        )

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout.strip()

    def start(self, *command, **env):
        self._log = self._network.folder / f"{self.address}.log"
        with self._log.open("ab") as log:
            env = BASE | self.env | env
            self.process = self._network.own(self._enter(command), env=env, stdout=log, stderr=log)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        until(lambda: self.log.count(text) >= times or self.process.poll() is not None)
        assert self.log.count(text) >= times, self.log

    def plug(self, is_in):
        self._network.switch.run("ip", "link", "set", f"to{self.pid}", "up" if is_in else "down")


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._count = folder, 0
        self._names = folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")

    def open(self):
        for program in ("unshare", "nsenter", "ip"):
            if not shutil.which(program, path=PATH):
                pytest.skip(f"namespaces cannot be made here: there is no `{program}`")
        self.callback(self._print_logs)
        self.switch = Host(self)
        made = self.switch.attempt("ip", "link", "add", "switch", "up", "type", "bridge")
        if made.returncode:
            pytest.skip(f"a bridge cannot be made here: {made.stderr}")
        return self

    def _print_logs(self):
        for log in sorted(self.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()[-2500:]}")

    def own(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, **options))
        self.callback(process.kill)
        return process

    def host(self, hostname, known_as=""):
        self._count += 1
        host = Host(self, f"192.0.2.{self._count}")
        self.switch.run(
            *("ip", "link", "add", f"to{host.pid}", "up", "master", "switch", "type", "veth"),
            *("peer", "name", "eth0", "netns", host.pid),
        )
        script = """
            ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up
            hostname "$2"; mount --bind "$3" /etc/hosts
        """
        host.run("sh", "-ec", script, "-", host.address, hostname, self._names)
        if known_as:
            with self._names.open("a") as names:
                names.write(f"{host.address} {known_as}\n")
        return host
