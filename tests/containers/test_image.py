"""Moot's image, and the image of a mesh."""

import shutil

import pytest

from tests.cli.command import until
from tests.containers.commands import MOOT, run

pytestmark = pytest.mark.timeout(600)


def test_search_ranks_by_meaning_with_no_network(image):
    confined = "--network=none", "--read-only", "--volume=/var/lib/moot", "--tmpfs=/tmp"
    container = run("docker", "run", "--detach", *confined, image, "gateway")
    try:
        until(lambda: "search ranks" in run("docker", "logs", container, check=False))
        assert "search ranks by meaning" in run("docker", "logs", container, check=False)
    finally:
        run("docker", "rm", "--force", "--volumes", container)


def test_a_build_that_overlooks_the_ignore_file_fails(image, name, project):
    run(MOOT, "deploy", "compose", project)
    # A Dockerfile in another place has no Dockerfile.dockerignore beside it.
    moved = shutil.copy(project / "deploy/compose/Dockerfile", project)
    options = f"--build-arg=MOOT_IMAGE={image}", f"--tag={name}", "--force-rm", "--no-cache"
    said = run("docker", "build", *options, "-f", moved, project, check=False)
    assert "deploy/compose must stay out of the image" in said
    assert not run("docker", "images", "--quiet", name)
