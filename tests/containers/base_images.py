"""Stand-ins for the Python and PostgreSQL images, made from Debian's packages with no registry.

They take the official images' names, so the Dockerfile and the written files run unchanged. They
exist only in the tests' own image store. The mirror, the package index and the trusted
certificates are those that this machine is set up with.
"""

import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from moot_cli.deploy.stack import POSTGRES_IMAGE, POSTGRES_USER
from tests.support.services import ROOT

PYTHON_IMAGE = re.search(r"PYTHON_IMAGE=(\S+)", (ROOT / "deploy/Dockerfile").read_text())[1]

_BUNDLE = "/etc/ssl/machine.crt"
_DATA = "/var/lib/postgresql/data"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_POSTGRES = f"""
    groupadd --gid {POSTGRES_USER} postgres
    useradd --uid {POSTGRES_USER} --gid postgres --home-dir /var/lib/postgresql postgres
    mkdir -p /etc/postgresql-common
    echo "create_main_cluster = false" > /etc/postgresql-common/createcluster.conf
    printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
    apt-get install -qy --no-install-recommends postgresql-17
    install -d -o postgres -g postgres -m 1777 {_DATA}
    install -d -o postgres -g postgres -m 3777 /var/run/postgresql
"""


def make_missing():
    for name, make in ((PYTHON_IMAGE, _python), (POSTGRES_IMAGE, _postgres)):
        if subprocess.run(["podman", "image", "exists", name]).returncode:
            print(f"Making a stand-in for {name}", flush=True)
            with tempfile.TemporaryDirectory(prefix="moot-image-") as folder:
                root = Path(folder, "root")
                _import(root, name, make(root))


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _debian(root, suite, script):
    mirrors = _output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    bootstrap = "debootstrap", "--variant=minbase", "--include=ca-certificates", suite, root
    subprocess.run([*bootstrap, *mirrors[:1]], check=True, stdout=subprocess.DEVNULL)
    shutil.copy(ssl.get_default_verify_paths().cafile, f"{root}{_BUNDLE}")
    settings = _output("apt-config", "dump", "Acquire::http::Proxy", "Acquire::https::Proxy")
    settings += f'\nAcquire::https::CaInfo "{_BUNDLE}";\n'
    (root / "etc/apt/apt.conf.d/50machine").write_text(settings)
    proxies = {name: text for name, text in os.environ.items() if name.lower().endswith("_proxy")}
    subprocess.run(
        ["chroot", root, "sh", "-ec", f"{script}\napt-get clean"],
        env={"PATH": _PATH, "DEBIAN_FRONTEND": "noninteractive", **proxies},
        check=True,
        stdout=subprocess.DEVNULL,
    )


def _python(root):
    _debian(root, "bookworm", "apt-get install -qy --no-install-recommends python3-venv")
    (root / "usr/local/bin/python").symlink_to("/usr/bin/python3")
    env = {"PATH": _PATH, "LANG": "C.UTF-8", "PIP_CERT": _BUNDLE, "SSL_CERT_FILE": _BUNDLE}
    index = _output(sys.executable, "-m", "pip", "config", "get", "global.index-url")
    env |= {"PIP_INDEX_URL": index} if index else {}
    passed = re.compile(r"PIP_(INDEX_URL|DEFAULT_TIMEOUT)|HF_ENDPOINT|HF_HUB_\w+_(TIMEOUT|XET)")
    env |= {name: text for name, text in os.environ.items() if passed.fullmatch(name)}
    return [f"ENV {name}={text}" for name, text in env.items()]


def _postgres(root):
    _debian(root, "trixie", _POSTGRES)  # This is the release that has PostgreSQL 17.
    shutil.copy(Path(__file__).with_name("postgres-entrypoint.sh"), root / "usr/local/bin/start")
    return [
        f"ENV PATH={_PATH}:/usr/lib/postgresql/17/bin",
        f"ENV PGDATA={_DATA}",
        "ENV LANG=C.UTF-8",
        f"VOLUME {_DATA}",
        "STOPSIGNAL SIGINT",
        'ENTRYPOINT ["start"]',
        'CMD ["postgres"]',
    ]


def _import(root, name, instructions):
    archive = root.with_suffix(".tar")
    subprocess.run(["tar", "--numeric-owner", "-cf", archive, "-C", root, "."], check=True)
    changes = [f"--change={each}" for each in instructions]
    subprocess.run(
        ["podman", "import", "-q", *changes, archive, f"docker.io/library/{name}"], check=True
    )
