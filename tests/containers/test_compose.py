"""The Compose file that `moot deploy` writes, run by testcontainers. The tests share one stack."""

import asyncio
import json
import os

import pytest

from moot import Client
from tests.containers.commands import MOOT, run
from tests.containers.traffic import Traffic

pytestmark = pytest.mark.timeout(900)

# The process that tini runs. Its death is a crash to the engine, unlike `docker kill`.
_CRASH = r"kill -9 $(grep -lP '^PPid:\t1$' /proc/[0-9]*/status | cut -d/ -f3)"


class Stack:
    def __init__(self, compose, folder):
        self.compose, self.folder = compose, folder

    def command(self, *words, **options):
        return run(*self.compose.docker_compose_command(), *words, cwd=self.folder, **options)

    def inside(self, service, *command):
        return self.compose.exec_in_container(list(command), service)[0].strip()

    def containers(self, service):
        return self.command("ps", "--quiet", service).split()

    async def up(self, workers):
        # Without --no-recreate, Compose replaces every container each time on Podman 4.
        scale = f"--scale=worker={workers}"
        await asyncio.to_thread(self.command, "up", "--wait", "--no-recreate", scale)


@pytest.fixture(scope="module")
def stack(image, name, project):
    from testcontainers.compose import DockerCompose

    run(MOOT, "deploy", "compose", project, "--name", name)
    folder = project / "deploy/compose"
    build = {"args": {"MOOT_IMAGE": image}, "labels": {"moot-test": name}}
    (folder / "test.yaml").write_text(json.dumps({"services": {"gateway": {"build": build}}}))
    compose = DockerCompose(folder, compose_file_name=["compose.yaml", "test.yaml"], build=True)
    with compose:
        yield Stack(compose, folder)


@pytest.fixture(autouse=True)
def logs(stack):
    """Pytest shows these if the test fails."""
    yield
    print(stack.command("logs", "--tail=30", check=False))


@pytest.fixture(scope="module")
def url(stack):
    return stack.inside("gateway", "printenv", "MOOT_PUBLIC_URL")


@pytest.fixture
async def traffic(stack, url):
    token = run(MOOT, "token", f"caller-{os.urandom(4).hex()}", cwd=stack.folder)
    ca = stack.folder / ".moot/tls/ca.crt"
    async with Client(f"{url}/agents/worker", token=token, ca=ca) as client:
        yield Traffic(client)


def test_the_stack_answers_as_the_guide_says(stack, url):
    token = run(MOOT, "token", "reader", cwd=stack.folder)
    send = "send", "-a", "echo", "hello", "--gateway", url, "--token", token
    assert run(MOOT, *send, cwd=stack.folder) == "hello"
    assert "warning: 0, problem: 0" in stack.inside("gateway", "moot", "doctor")


def test_a_container_is_confined_and_has_only_its_own_secrets(stack):
    assert stack.inside("worker", "id", "-u") == "10001"
    assert stack.inside("worker", "ls", "/var/lib/moot/keys") == "worker.pem"
    files = stack.inside("worker", "find", "/srv/mesh", "-type", "f").split()
    assert sorted(files) == ["/srv/mesh/moot.toml", "/srv/mesh/shop.py"]
    assert "Read-only" in stack.command("exec", "-T", "worker", "touch", "file", check=False)


async def test_scaling_up_and_down_loses_nothing(stack, traffic):
    await stack.up(workers=3)
    async with traffic.under_way() as jobs:
        assert len({name for job in jobs for name in job.containers}) == 3
        await stack.up(workers=2)
    assert len(stack.containers("worker")) == 2
    assert any(len(job.containers) > 1 for job in jobs if job.kind == "works")


async def test_a_new_version_finishes_the_tasks_of_the_old(stack, traffic, project):
    await stack.up(workers=2)
    source = project / "shop.py"
    source.write_text(source.read_text().replace('"v1"', '"v2"'))
    stack.command("build")
    async with traffic.under_way() as jobs:
        # This replaces the containers that `up` would, and spares the database on Podman 4 too.
        services = "--scale=worker=2", "--no-deps", "gateway", "worker", "echo"
        await asyncio.to_thread(stack.command, "up", "--wait", *services)
    assert {job.versions[0] for job in jobs} == {"v1"}
    assert {job.versions[-1] for job in jobs if job.kind == "asks"} == {"v2"}
    assert {job.kind for job in jobs if job.versions[-1] == "v2"} == {"asks", "sleeps", "works"}


async def test_a_replica_takes_over_from_one_that_is_killed(stack, traffic):
    await stack.up(workers=2)
    async with traffic.under_way() as jobs:
        await asyncio.to_thread(run, "docker", "kill", stack.containers("worker")[0])
    assert any(len(job.containers) > 1 for job in jobs if job.kind == "works")


async def test_the_engine_restarts_services_that_crash(stack, traffic):
    await stack.up(workers=1)
    containers = [*stack.containers("gateway"), *stack.containers("worker")]

    def started():
        return run("docker", "inspect", "--format={{.State.StartedAt}}", *containers).splitlines()

    before = started()
    async with traffic.under_way():
        for each in containers:
            await asyncio.to_thread(run, "docker", "exec", each, "sh", "-c", _CRASH, check=False)
    assert not set(before) & set(started())


async def test_killing_the_database_loses_nothing(stack, traffic):
    await stack.up(workers=2)
    [database] = stack.containers("postgres")
    async with traffic.under_way():
        await asyncio.to_thread(run, "docker", "kill", database)
        await asyncio.to_thread(run, "docker", "start", database)
    assert "automatic recovery" in run("docker", "logs", database, check=False)


async def test_tasks_outlive_every_container(stack, traffic):
    await stack.up(workers=2)
    async with traffic.under_way():
        await asyncio.to_thread(stack.command, "kill")
        await asyncio.to_thread(stack.command, "rm", "--force", "--volumes")
        await stack.up(workers=2)
