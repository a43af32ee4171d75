"""What `moot deploy` writes, as Compose, kustomize and systemd read it."""

import json
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from pathspec import GitIgnoreSpec

from moot.protocol.errors import UsageError
from moot.trust.keyring import enrolled
from moot.trust.keys import Key, rotate
from tests.cli.deploy.containers import example
from tests.cli.deploy.hosts import tool
from tests.cli.deploy.rendering import Cluster, compose, compose_mounts, output
from tests.support.services import ROOT

PLATFORMS = ("compose", "kubernetes")
AWKWARD = ["My_Agent.v2", "my-agent-v2", "postgres", "databases", "1e3", "y", "no", "L" * 64]
EVERY_KIND = """
[settings]
grace = 40.5
port = 9000

[agents.tools]
mcp = "servers.json"

[agents.writer]
description = "Writes."
instructions = "Keep ${placeholders} as they are."
model = { name = "${MODEL_NAME:-small}", url = "https://models.example/v1", key = "${MODEL_KEY}" }

[agents.script]
command = [".venv/bin/python", "job.py", "${file:pass $1.txt}"]
description = "Runs a job."
env = { JOB_TOKEN = "${JOB_SECRET}" }
settings = { grace = 1, store = "postgresql://script@db.example/script" }

[agents.crew]
team = "pipeline"
description = "Writes, then runs."
members = [{ agent = "writer" }, { agent = "script" }]

[agents.vendor]
url = "https://vendor.example"
credentials = { token = "${VENDOR_TOKEN}" }
""" + "".join(f'[agents."{name}"]\nrun = "desk.py:counter"\n' for name in AWKWARD)
VARIABLES = {
    name: f"${name} 'x'" for name in ("MODEL_KEY", "JOB_SECRET", "VENDOR_TOKEN", "TRACKER")
}
NAMES = ["gateway", "tools", "writer", "script", "crew", *AWKWARD]


@pytest.fixture
def project(tmp_path):
    return example(tmp_path)


@pytest.fixture
def large(tmp_path):
    folder = example(tmp_path).rename(tmp_path / "My $HOME: mesh")
    server = {"command": "npx", "args": ["tracker"], "env": {"TOKEN": "${env:TRACKER}"}}
    (folder / "servers.json").write_text(json.dumps({"mcpServers": {"tracker": server}}))
    (folder / "moot.toml").write_text(EVERY_KIND)
    (folder / "requirements.txt").write_text("rich\n")
    (folder / "pass $1.txt").write_text("open-sesame")
    return folder


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def public(folder):
    return {name: text for name, text in files_in(folder).items() if not name.startswith(".moot/")}


def validate(*paths):
    said = output(tool("kubernetes-validate"), "--strict", *paths)
    assert "WARN" not in said  # It only warns of a kind that it has no schema for.
    return said


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_files_in_the_repository_are_fresh(deploy, project, platform):
    deploy(platform, project, "--into", project.parent / platform)
    advice = f"moot deploy {platform} deploy/example --into deploy/{platform}"
    assert public(project.parent / platform) == public(ROOT / "deploy" / platform), advice


def test_compose_for_every_kind_of_entry(deploy, large):
    said, into = deploy("compose", large), large / "deploy/compose"
    assert "set JOB_SECRET, MODEL_KEY, TRACKER, VENDOR_TOKEN in the shell" in said
    assert "the image may lack npx" in said
    assert '[".venv/bin/pip", "install"' in (into / "Dockerfile").read_text().replace("./", "")
    with pytest.raises(AssertionError, match="set it in the shell"):
        compose(into)

    config = compose(into, **VARIABLES)
    services, held = config["services"], {}
    assert services["gateway"]["build"]["context"] == str(large)
    for label in services.keys() - {"postgres", "databases"}:
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,62}", label)
        name = services[label]["command"][1].partition(":")[2] or "gateway"
        mounts = compose_mounts(config, label)
        assert all(Path(path).stat().st_mode & stat.S_IROTH for path in mounts.values())
        private = [place for place, path in mounts.items() if "PRIVATE" in Path(path).read_text()]
        ca = ["/var/lib/moot/keys/mesh.ca"] * (name == "gateway")
        assert private == [f"/var/lib/moot/keys/{name}.pem", *ca]
        assert [Key.read(Path(mounts[private[0]])).jwk] == enrolled(into / ".moot")[name]
        held[name] = {k: v for k, v in services[label]["environment"].items() if k in VARIABLES}
    assert stat.S_IMODE((into / ".moot").stat().st_mode) == 0o700
    assert_each_has_its_own(held)
    assert (
        Path(compose_mounts(config, "script")["/srv/mesh/pass $1.txt"]).read_text() == "open-sesame"
    )
    assert "MOOT_STORE" not in services["script"]["environment"]
    assert services["crew"]["environment"]["MOOT_JOIN"] == "https://gateway:9000"
    assert [services[name]["stop_grace_period"] for name in ("crew", "script")] == ["46s", "6s"]


def test_tls_can_be_turned_off(deploy, project):
    with (project / "moot.toml").open("a") as file:
        file.write("[settings]\ntls = false\n")
    deploy("compose", project)
    services = compose(project / "deploy/compose")["services"]
    assert services["editor"]["environment"]["MOOT_JOIN"] == "http://gateway:8710"
    assert {services[name]["environment"]["MOOT_TLS"] for name in ("gateway", "editor")} == {
        "false"
    }


def assert_each_has_its_own(held):
    owners = dict(writer="MODEL_KEY", script="JOB_SECRET", gateway="VENDOR_TOKEN", tools="TRACKER")  # noqa: C408
    own = {name: {variable: VARIABLES[variable]} for name, variable in owners.items()}
    assert held == {name: own.get(name, {}) for name in NAMES}


def test_kubernetes_for_every_kind_of_entry(deploy, large, tmp_path):
    said, into = deploy("kubernetes", large), large / "deploy/kubernetes"
    assert "give MODEL_KEY a value" in said
    with pytest.raises(AssertionError, match="variables/"):
        Cluster(into)
    for name, value in VARIABLES.items():
        (into / ".moot/variables" / name).write_text(value)

    cluster, held = Cluster(into), {}
    for label, deployment in cluster.all("Deployment").items():
        pod = deployment["spec"]["template"]["spec"]
        name = pod["containers"][0]["args"][1].partition(":")[2] or "gateway"
        ca = ["mesh.ca"] * (name == "gateway")
        assert list(cluster.mounts(pod)["/var/lib/moot/keys"]) == [f"{name}.pem", *ca]
        assert str(cluster.mounts(pod)).count("BEGIN PRIVATE") == 1 + len(ca)
        held[name] = {k: v for k, v in cluster.env(pod).items() if k in VARIABLES}
        assert deployment["spec"]["replicas"] == 2
        assert pod["terminationGracePeriodSeconds"] == {"gateway": 51, "script": 6}.get(name, 46)
        for kind in ("PodDisruptionBudget", "HorizontalPodAutoscaler", "NetworkPolicy"):
            assert label in cluster.all(kind)
    assert_each_has_its_own(held)

    # Schemas are slow to check, so of this mesh's many like objects only the oddest go.
    odd = [
        each for each in cluster.text.split("\n---\n") if re.search(r"name: (script|.?y\b)", each)
    ]
    (tmp_path / "odd.yaml").write_text("\n---\n".join(odd))
    deploy("kubernetes", example(tmp_path))
    built = Cluster(tmp_path / "example/deploy/kubernetes")
    (tmp_path / "built.yaml").write_text(built.text)
    kept = set((ROOT / "deploy/kubernetes").glob("*.yaml")) - {
        ROOT / "deploy/kubernetes/kustomization.yaml"
    }
    said = validate(tmp_path / "odd.yaml", tmp_path / "built.yaml", *kept)
    assert said.count("built.yaml") == len(built.objects)


def test_secrets_stay_out_of_git_and_the_image(deploy, large):
    (large / ".dockerignore").write_text("notes\n!**/.env\n")
    for name in ("notes", ".env", "state/joined/a.json", "state/keys/a.pem"):
        (large / name).parent.mkdir(parents=True, exist_ok=True)
        (large / name).write_text("private")
    for platform in PLATFORMS:
        deploy(platform, large, "--state", large / "state")
    output("git", "init", "-q", large)
    seen = output("git", "-C", large, "ls-files", "-oz", "--exclude-standard", "deploy").split("\0")
    assert "deploy/compose/compose.yaml" in seen
    password = (large / "deploy/compose/.moot/postgres/crew.password").read_text()
    for name in filter(None, seen):
        assert not re.search(f"PRIVATE|open-sesame|{password}", (large / name).read_text())

    # These patterns mean the same to Docker as to git.
    rules = (large / "deploy/compose/Dockerfile.dockerignore").read_text().splitlines()
    copied = set(GitIgnoreSpec.from_lines(rules).match_files(files_in(large), negate=True))
    written = {name for name in seen if name.startswith("deploy/kubernetes/")}
    own = {"moot.toml", "desk.py", "servers.json", "requirements.txt", ".dockerignore"}
    assert copied - written == own


@pytest.mark.parametrize(
    ("model", "is_fetched"), [("owner/model", True), ("none", False), ("models/own", False)]
)
def test_the_image_fetches_the_meshs_own_search_model(deploy, project, model, is_fetched):
    (project / "models/own").mkdir(parents=True)
    with (project / "moot.toml").open("a") as file:
        file.write(f'[settings]\nsearch_model = "{model}"\n')
    deploy("compose", project)
    step = f'"moot_cli.deploy.models", "{model}"]'
    assert (step in (project / "deploy/compose/Dockerfile").read_text()) == is_fetched


def test_a_second_run_keeps_keys_and_edits(deploy, project):
    into, mesh = project / "deploy/kubernetes", project / "moot.toml"
    deploy("kubernetes", project)
    before = files_in(into)
    assert "is up to date" in deploy("kubernetes", project)
    assert files_in(into) == before

    with (into / "Dockerfile").open("a") as file:
        file.write("ENV MINE=1\n")
    mesh.write_text(mesh.read_text().replace("agents.counter", "agents.tally"))
    said = deploy("kubernetes", project)
    assert "Kept your edits" in said and "Made keys for tally in" in said
    assert "MINE" in (into / "Dockerfile").read_text()
    assert not (into / "agent-counter.yaml").exists()
    assert "counter" not in (into / "kustomization.yaml").read_text()

    (into / "gateway.yaml").write_text("mine")
    edited = files_in(into)
    with pytest.raises(UsageError, match=r"gateway\.yaml would lose your edits"):
        deploy("kubernetes", project, "--image", "mesh:2")
    assert files_in(into) == edited
    deploy("kubernetes", project, "--image", "mesh:2", "--force")
    assert "mesh:2" in (into / "gateway.yaml").read_text()
    secret = [name for name in before if re.match(r"\.moot/(keys|env)/|.*password", name)]
    assert len(secret) == 11 and all(files_in(into)[name] == before[name] for name in secret)


def test_a_file_that_moot_did_not_write_is_kept(deploy, project):
    (project / "ops").mkdir()
    (project / "ops/compose.yaml").write_text("mine")
    with pytest.raises(UsageError, match="would lose your edits"):
        deploy("compose", project, "--into", project / "ops")
    assert files_in(project / "ops") == {"compose.yaml": b"mine"}


def test_a_rotated_key_is_enrolled_and_can_be_mounted(deploy, project):
    state = project / "deploy/compose/.moot"
    deploy("compose", project)
    new = rotate(state, "editor")
    deploy("compose", project)
    assert enrolled(state)["editor"][1] == new.jwk
    assert (state / "keys/editor.pem").stat().st_mode & stat.S_IROTH


RUN = '[agents.a]\nrun = "desk.py:counter"\n'


def test_a_container_keeps_its_own_paths(deploy, project):
    env = 'env = { PATH = "${PATH}:bin", A = "${HOME}/a", B = "${PWD}", C = "${MOOT_STORE}" }'
    (project / "moot.toml").write_text(RUN + env)
    for platform in PLATFORMS:
        assert "Note" not in deploy(platform, project)
    cluster = Cluster(project / "deploy/kubernetes")
    for given in (
        compose(project / "deploy/compose", PWD="/here")["services"]["a"]["environment"],
        cluster.env(cluster.all("Deployment")["a"]["spec"]["template"]["spec"]),
    ):
        assert not given.keys() & {"PATH", "HOME"}
        assert given["PWD"] == "/srv/mesh" and "@postgres:" in given["MOOT_STORE"]


def test_paths_in_an_mcp_hosts_file(deploy, project):
    def written(**server):
        (project / "mcp.json").write_text(json.dumps({"mcpServers": {"own": server}}))
        return deploy("compose", project)

    (project / "moot.toml").write_text('[agents.a]\nmcp = "mcp.json"')
    here = "${workspaceFolder}"
    assert "Note" not in written(command="python", args=[f"{here}/desk.py"], cwd=here)
    assert "may lack bin/gone" in written(command=f"{here}/bin/gone")
    for path in (f"{project}/desk.py", "${HOME}/notes"):
        assert f"{path} is outside the mesh's folder" in written(command="python", args=[path])


@pytest.mark.parametrize("folder", ["", "./", "${PWD}/"])
def test_a_programs_requirements_stay_out_of_moots_environment(deploy, project, folder):
    (project / "requirements.txt").write_text("mcp<2\n")
    (project / "moot.toml").write_text(f'[agents.a]\ncommand = ["{folder}.venv/bin/python"]')
    deploy("compose", project)
    installs = re.findall(r'"(\S*pip)"', (project / "deploy/compose/Dockerfile").read_text())
    assert installs == ["./.venv/bin/pip"]


def test_a_git_agent_is_told_that_the_image_has_no_repository(deploy, project):
    (project / "moot.toml").write_text('[agents.log]\nmcp = { command = "mcp-server-git" }')
    assert "log will find no git repository" in deploy("compose", project)


def test_an_issuer_on_loopback_is_remarked_on(deploy, project):
    issuer = '[auth.oidc.corp]\nissuer = "http://localhost:9000"\naudience = "mesh"'
    (project / "moot.toml").write_text(RUN + issuer)
    assert "auth.oidc.corp.issuer is on loopback" in deploy("compose", project)


@pytest.mark.parametrize("name", ["autogen", "crewai"])
def test_an_example_gets_its_models_key(deploy, tmp_path, name):
    said = deploy("compose", ROOT / "examples" / name, "--into", tmp_path)
    assert "set OPENAI_API_KEY in the shell" in said


def test_a_pod_has_room_for_each_worker(deploy, project):
    (project / "moot.toml").write_text(RUN + "[settings]\nworkers = 12")
    deploy("kubernetes", project)
    limits = {
        name: each["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
        for name, each in Cluster(project / "deploy/kubernetes").all("Deployment").items()
    }
    assert limits == {"gateway": "2Gi", "a": "12Gi"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no agents"),
        ('[agents.a]\nrun = "gone.py"', "there is no file"),
        ('[agents.a]\nrun = "../example/desk.py"', "only the folder of moot.toml"),
        ('[agents.a]\nmcp = "/etc/servers.json"', "only the folder of moot.toml"),
        ('[agents.a]\ncomand = ["sort"]', "did you mean 'command'"),
        (RUN + 'env = { API_KEY = "sk-0123456789abcdef" }', "API_KEY holds a secret"),
        (RUN + 'env = { MOOT_PORT = "1" }', "the deployment sets MOOT_PORT"),
        (RUN + 'settings = { public_url = "https://a.example" }', "its own address"),
        (RUN + '[settings]\nstore = "postgresql://a:sk-0123@db/a"', "store holds a secret"),
        (RUN + "[settings]\nopen = true", "requires tokens"),
        (RUN + '[settings]\ntls_cert = "a.pem"', "private CA"),
        (RUN + '[settings]\npublic_url = "http://hub:8710"', "begin with https"),
        (RUN + '[settings]\nfiles = "/tmp/files"', "cannot be a folder"),
        (RUN + '[settings]\nreplica_url = "https://a.example"', "an address of its own"),
        (RUN + "[polcy]", "did you mean 'policy'"),
    ],
)
def test_a_mesh_that_cannot_be_deployed(deploy, project, text, words):
    (project / "moot.toml").write_text(text)
    with pytest.raises(UsageError, match=words) as refused:
        deploy("compose", project)
    assert "sk-0123" not in str(refused.value)
    assert not (project / "deploy").exists()


@pytest.mark.parametrize(
    "option", [("--name", "My Mesh"), ("--image", "a b"), ("--public-url", "mesh"), ("--into", ".")]
)
def test_a_bad_option(deploy, project, monkeypatch, option):
    monkeypatch.chdir(project)
    with pytest.raises(UsageError, match=option[0]):
        deploy("compose", *option)


def test_systemd_accepts_the_units_and_gives_each_a_user(tmp_path):
    # It checks that the program exists.
    for unit in (ROOT / "deploy/systemd").iterdir():
        text = unit.read_text().replace("/opt/moot/bin/moot", shutil.which("true"))
        for agent in ("editor", "counter"):
            (tmp_path / unit.name.replace("@", f"@{agent}")).write_text(text)
    command = [tool("systemd-analyze"), "verify", *tmp_path.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, re.findall(".*moot.*", done.stdout + done.stderr)) == (0, [])
    users = re.findall(r"\sUser: (moot.*)", output(*command, SYSTEMD_LOG_LEVEL="debug"))
    assert sorted(users) == ["moot-counter", "moot-editor", "moot-gateway"]
