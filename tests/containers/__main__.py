"""Builds Moot's image, and runs the tests that need a container engine. Arguments go to pytest.

It uses the Docker engine if one answers, and otherwise a Podman of its own.
"""

import os
import shutil
import subprocess
import sys

from tests.containers import base_images, podman
from tests.support.services import ROOT

IMAGE = "moot-test"
BUILD = "build", "-f", "deploy/Dockerfile", "-t", IMAGE
PYTEST = sys.executable, "-m", "pytest", "-v", "tests/containers", *sys.argv[1:]


def with_docker():
    subprocess.run(["docker", *BUILD, "."], check=True)
    try:
        return subprocess.run(PYTEST).returncode
    finally:
        subprocess.run(["docker", "rmi", IMAGE])  # The builder's cache keeps the layers.


def with_podman():
    lacking = [each for each in podman.PROGRAMS if not shutil.which(each)]
    lacking += ["root"] * (os.geteuid() != 0)
    if lacking:
        return f"No Docker engine answers, and Podman cannot stand in without {', '.join(lacking)}."
    podman.use_store(podman.CACHE)
    base_images.make_missing()
    subprocess.run(["podman", *BUILD, "--network=host", "--layers", "."], check=True)
    subprocess.run(["podman", "image", "prune", "--force"], stdout=subprocess.DEVNULL)
    return podman.run_isolated(*PYTEST)


def main():
    os.chdir(ROOT)
    os.environ["MOOT_TEST_IMAGE"] = IMAGE
    os.environ["PATH"] += f"{os.pathsep}{ROOT / '.venvs/tools/bin'}"
    docker = shutil.which("docker")
    if docker and not subprocess.run([docker, "info"], capture_output=True).returncode:
        return with_docker()
    return with_podman()


if __name__ == "__main__":
    sys.exit(main())
