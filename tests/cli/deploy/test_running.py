"""The written stacks, run."""

import json
import os

from moot.trust.tokens import issue
from tests.cli.deploy.containers import container, example, start_postgres
from tests.cli.deploy.rendering import Cluster, compose, compose_mounts

HEADLINE, VERDICT = "Harbour reopens after storm", "4 words: it fits"


def test_the_commands_and_environment_of_the_compose_file(network, deploy, tmp_path):
    project, into = example(tmp_path), tmp_path / "compose"
    deploy("compose", project, "--into", into)
    config = compose(into)
    services = config["services"]
    hosts = {
        name: container(
            network,
            service.get("hostname", f"c0ffee{number}"),
            known_as=name,
            project=project,
            env=service.get("environment", {}),
            mounts=compose_mounts(config, name),
        )
        for number, (name, service) in enumerate(services.items())
    }
    start_postgres(hosts["postgres"], services["postgres"]["command"])
    for _ in range(2):  # It runs again at each `up`.
        hosts["databases"].run(*services["databases"]["command"])
    for name in ("gateway", "editor", "counter"):
        hosts[name].start("moot", *services[name]["command"])
    for name in ("editor", "counter"):
        hosts[name].wait_for("registered with")
    for name in services.keys() - {"databases"}:
        hosts[name].run(*services[name]["healthcheck"]["test"][1:])

    gateway, editor = hosts["gateway"], hosts["editor"]
    # As from the published port, with a token from the deployment's own folder.
    token = issue(into / ".moot", "reader", lifetime=3600)
    outside = {"MOOT_STATE": str(into / ".moot"), "MOOT_GATEWAY": gateway.env["MOOT_PUBLIC_URL"]}
    assert (
        gateway.run("moot", "send", "-a", "editor", HEADLINE, "--token", token, **outside)
        == VERDICT
    )
    findings = json.loads(gateway.run("moot", "doctor", "-o", "json", MOOT_CONNECT_TIMEOUT="30"))
    assert {each["level"] for each in findings} == {"ok"}
    assert editor.run("ls", "/var/lib/moot/keys") == "editor.pem"
    assert "Read-only" in editor.attempt("touch", "/srv/mesh/file").stderr
    others = editor.env["MOOT_STORE"].rpartition("/")[0] + "/moot_gateway"
    assert "permission denied" in editor.attempt("psql", others, "-c", "SELECT 1").stderr

    editor.process.terminate()
    assert editor.process.wait(int(services["editor"]["stop_grace_period"].rstrip("s"))) == 0


def test_the_pods_of_the_kustomization(network, deploy, tmp_path):
    project, into = example(tmp_path), tmp_path / "kubernetes"
    deploy("kubernetes", project, "--into", into)
    cluster = Cluster(into)

    def pod(workload, known_as=""):
        spec, mounts = workload["spec"]["template"]["spec"], {}
        for place, content in cluster.mounts(spec).items():
            mounts[place] = source = tmp_path / f"volume-{os.urandom(4).hex()}"
            files = content if isinstance(content, dict) else {"": content}
            for name, text in files.items():
                (source / name).parent.mkdir(exist_ok=True)
                (source / name).write_text(text)
        options = {"project": project, "env": cluster.env(spec), "mounts": mounts}
        host = container(network, spec.get("hostname", "pod"), known_as=known_as, **options)
        [host.spec] = spec["containers"]
        return host

    server = pod(cluster.all("StatefulSet")["postgres"], "postgres")
    start_postgres(server, server.spec["args"])
    [job] = map(pod, cluster.all("Job").values())
    job.run(*job.spec["command"])
    deployments = cluster.all("Deployment")
    first, second = pod(deployments["gateway"], "gateway"), pod(deployments["gateway"])
    editor, *counters = (pod(deployments[name]) for name in ("editor", "counter", "counter"))
    for host in (first, second, editor, *counters):
        host.start("moot", *host.spec["args"])
    for host in (editor, *counters):
        host.wait_for("registered with")
    second.wait_for("is listening")
    for host in (second, editor):
        ports = {each["name"]: each["containerPort"] for each in host.spec["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            get = host.spec[probe]["httpGet"]
            url = f"{get['scheme'].lower()}://{host.address}:{ports[get['port']]}{get['path']}"
            job.run("curl", "-fsSk", url)

    counters[0].process.terminate()
    assert counters[0].process.wait(60) == 0
    # No agent has spoken to this gateway, and one counter is gone.
    assert second.run("moot", "send", "-a", "editor", HEADLINE) == VERDICT
