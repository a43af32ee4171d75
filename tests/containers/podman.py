"""A Podman of the tests' own, for a Linux machine that has no Docker engine. It needs root.

Images are built into a cache folder, with the machine's network. Containers run in a temporary
store that only reads that cache, inside network, mount and process namespaces. So they reach
nothing outside, and all of them end with the command, however it ends.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.cli.command import until
from tests.support.services import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moot-containers"
PROGRAMS = ("podman", "runc", "catatonit", "iptables", "ip", "debootstrap", "docker")

_SOCKET = "/run/podman.sock"
_ENGINE = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run"
[storage.options]
additionalimagestores = [{others}]
"""


def use_store(folder, *, reading=None):
    """Point every later `podman` of this process at the store in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    others = f'"{reading}/storage"' if reading else ""
    for variable, text in (("CONTAINERS_CONF", _ENGINE), ("CONTAINERS_STORAGE_CONF", _STORAGE)):
        path = folder / f"{variable.lower()}.toml"
        path.write_text(text.format(folder=folder, others=others))
        os.environ[variable] = str(path)


def run_isolated(*command):
    """Run a command for which `docker` and `podman` are this engine. Gives its exit code."""
    unshare = "unshare", "--net", "--mount-proc", "--pid", "--kill-child", "catatonit", "--"
    with tempfile.TemporaryDirectory(prefix="moot-podman-") as folder:
        inside = sys.executable, "-m", "tests.containers.podman", folder, *command
        return subprocess.run([*unshare, *inside], cwd=ROOT).returncode


def _check_health():
    """Podman leaves health checks to systemd's timers, and there is no systemd in here."""
    while True:
        listed = subprocess.run(["podman", "ps", "-q"], capture_output=True, text=True)
        for container in listed.stdout.split():
            subprocess.run(["podman", "healthcheck", "run", container], capture_output=True)
        time.sleep(2)


@contextmanager
def _engine(folder):
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    use_store(folder, reading=CACHE)
    plugins = folder / "docker/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins.parent / "config.json").write_text("{}")
    if compose := shutil.which("docker-compose"):
        (plugins / "docker-compose").symlink_to(compose)
    os.environ.update(
        DOCKER_HOST=f"unix://{_SOCKET}", DOCKER_CONFIG=str(plugins.parent), DOCKER_BUILDKIT="0"
    )
    # Its errors reach the client too, and its log complains of systemd's absence at each start.
    service = "podman", "system", "service", "--time=0", f"unix://{_SOCKET}"
    subprocess.Popen(service, stderr=subprocess.DEVNULL)
    until(Path(_SOCKET).exists)
    threading.Thread(target=_check_health, daemon=True).start()
    try:
        yield
    finally:
        # The namespaces take everything else with them, but not the containers' cgroups.
        for kind in ("pod", "container"):
            subprocess.run(["podman", kind, "rm", "-af", "--time=0"], capture_output=True)


if __name__ == "__main__":
    with _engine(Path(sys.argv[1])):
        sys.exit(subprocess.run(sys.argv[2:]).returncode)
