"""The Kubernetes manifests that `moot deploy` writes, as far as `podman kube play` takes them.

Podman is no cluster, and its version 4.3 crashes on the manifests as they are. `Player` says what
it changes for that. Images, arguments, variables, mounted files and security contexts stay.
"""

import asyncio
import json
import os

import pytest
import yaml

from moot import Client
from tests.cli.command import until
from tests.cli.deploy.rendering import Cluster
from tests.containers.commands import MOOT, run
from tests.containers.traffic import Traffic

pytestmark = pytest.mark.timeout(900)


class Player:
    def __init__(self, cluster, network, folder):
        self.cluster, self.network, self.folder = cluster, network, folder

    def _config_maps(self):
        """Podman can neither decode a Secret's files nor read variables from one."""
        secrets = [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
            | {"data": self.cluster.secret(name)}
            for name in self.cluster.all("Secret")
        ]
        return [*self.cluster.all("ConfigMap").values(), *secrets]

    def _pod(self, workload, name):
        """Podman has no StatefulSet or Job, so each replica of any workload is played as a Pod."""
        text = json.dumps(workload["spec"]["template"])
        for old, new in (("secret", "configMap"), ("secretName", "name")):
            text = text.replace(f'"{old}":', f'"{new}":')
        text = text.replace('"secretRef":', '"configMapRef":')
        pod = json.loads(text.replace('"secretKeyRef":', '"configMapKeyRef":'))
        [container], volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
        # It would publish every port on the host, and probe port 0 for one that has a name.
        container.pop("ports", None)
        container.pop("livenessProbe", None)
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            claimed = claim["metadata"]["name"]
            volumes.append({"name": claimed, "persistentVolumeClaim": {"claimName": claimed}})
        for volume in volumes:  # It would give all pods the same emptyDir of one name.
            volume["name"] += f"-{name}"
        files = self.cluster.mounts(workload["spec"]["template"]["spec"])
        for mount in container["volumeMounts"]:
            mount["name"] += f"-{name}"
            if key := mount.pop("subPath", None):  # It would mount the whole volume.
                (path := self.folder / key).write_text(files[mount["mountPath"]])
                mount["name"] += "-file"
                volumes.append({"name": mount["name"], "hostPath": {"path": str(path)}})
        return {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": {"name": name}}

    def play(self, workload, name):
        """Start one pod, and give its container. A Service becomes an alias in the network."""
        path = self.folder / f"{name}.yaml"
        pod = self._pod(workload, name)
        path.write_text(yaml.safe_dump_all([*self._config_maps(), pod]))
        service = workload["metadata"]["name"]
        alias = f":alias={service}" if service in self.cluster.all("Service") else ""
        run("podman", "kube", "play", "--quiet", f"--network={self.network}{alias}", path)
        return f"{name}-{pod['spec']['containers'][0]['name']}"


def address(container):
    template = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
    return run("podman", "inspect", f"--format={template}", container)


def passes(workload, probe, container):
    [spec] = workload["spec"]["template"]["spec"]["containers"]
    get, ports = spec[probe]["httpGet"], {each["name"]: each for each in spec["ports"]}
    port = ports[get["port"]]["containerPort"]
    url = f"{get['scheme'].lower()}://{address(container)}:{port}{get['path']}"
    status = "-sk", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}"
    return run("curl", *status, url, check=False) == "200"


@pytest.fixture
def player(image, name, project, tmp_path):
    if "CONTAINERS_STORAGE_CONF" not in os.environ:
        pytest.skip("the engine is not the tests' own Podman")
    run(MOOT, "deploy", "kubernetes", project, "--name", name)
    folder = project / "deploy/kubernetes"
    options = f"--build-arg=MOOT_IMAGE={image}", f"--tag={name}:dev", f"--label=moot-test={name}"
    run("podman", "build", *options, "-f", folder / "Dockerfile", project)
    run("podman", "network", "create", name)
    yield Player(Cluster(folder), name, tmp_path)
    for container in run("podman", "ps", "-a", "--format={{.Names}}").split():
        print(container, run("podman", "logs", "--tail=15", container, check=False))
    run("podman", "network", "rm", "--force", "--time=0", name)


async def test_the_pods_run_and_lose_nothing_when_they_are_replaced(player, project):
    cluster = player.cluster
    deployments = cluster.all("Deployment")
    player.play(cluster.all("StatefulSet")["postgres"], "postgres-0")
    [job] = cluster.all("Job").values()
    assert run("podman", "wait", player.play(job, "databases")) == "0"

    def start(*names):
        pods = [(deployments[name.partition("-")[0]], name) for name in names]
        containers = [player.play(workload, name) for workload, name in pods]
        for (workload, _), container in zip(pods, containers, strict=True):
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                until(lambda: passes(workload, probe, container), 240)  # noqa: B023
        return containers

    def replace(old, new):
        start(new)
        grace = deployments["worker"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        run("podman", "stop", f"--time={grace}", old)
        assert run("podman", "wait", old) == "0"

    gateway, _ = start("gateway-1", "gateway-2")
    first, second, _ = start("worker-1", "worker-2", "echo-1")
    assert run("podman", "exec", first, "id", "-u") == "10001"
    assert "Read-only" in run("podman", "exec", first, "touch", "file", check=False)
    assert "warning: 0, problem: 0" in run("podman", "exec", gateway, "moot", "doctor")

    url = run("podman", "exec", gateway, "printenv", "MOOT_PUBLIC_URL")
    port = url.rpartition(":")[2]

    async def forward(reader, writer):
        """Do what `kubectl port-forward` does."""

        async def copy(source, sink):
            while data := await source.read(65536):
                sink.write(data)
            sink.close()

        back, forth = await asyncio.open_connection(gateway_address, port)
        await asyncio.gather(copy(reader, forth), copy(back, writer), return_exceptions=True)

    gateway_address, folder = address(gateway), project / "deploy/kubernetes"
    token, ca = run(MOOT, "token", "reader", cwd=folder), folder / ".moot/tls/ca.crt"
    async with (
        await asyncio.start_server(forward, "127.0.0.1", port),
        Client(f"{url}/agents/worker", token=token, ca=ca) as client,
        Traffic(client).under_way() as jobs,
    ):
        await asyncio.to_thread(replace, first, "worker-3")
        await asyncio.to_thread(replace, second, "worker-4")
    assert all(len(job.containers) > 1 for job in jobs if job.kind == "asks")
