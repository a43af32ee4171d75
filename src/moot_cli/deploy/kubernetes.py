"""Writes a stack as a kustomization.

Agents need no Service: each pod registers its own address with the gateway, and is called there.
Kustomize puts a hash in each secret's name, so a changed secret replaces the pods that mount it.
"""

import hashlib
import os
import shlex
from pathlib import Path
from typing import Any

from moot.settings import GATEWAY
from moot.trust.keys import write_once
from moot_cli.deploy import secrets
from moot_cli.deploy.files import as_yaml, literal
from moot_cli.deploy.stack import (
    DATABASES,
    POSTGRES,
    POSTGRES_IMAGE,
    POSTGRES_USER,
    STATE,
    USER,
    Stack,
    StackService,
)

Json = dict[str, Any]

_REPLICAS, _MOST_REPLICAS = 2, 6
_UNLISTING = 5  # seconds for a stopping gateway to be taken out of its Service
_NAME, _PART = "app.kubernetes.io/name", "app.kubernetes.io/part-of"
_CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def files(stack: Stack, into: Path) -> dict[str, str]:
    namespace = _object("v1", "Namespace", stack.name)
    namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    resources = {"namespace.yaml": [namespace], "network.yaml": _network(stack)}
    if stack.tenants:
        resources["postgres.yaml"] = _database(stack)
    for each in stack.services:
        resources[f"{'' if each.is_gateway else 'agent-'}{each.label}.yaml"] = _service(stack, each)
    kustomization = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "namespace": stack.name,
        "resources": list(resources),
        "secretGenerator": _secrets(stack),
        "configMapGenerator": _public(stack),
    }
    written = {name: as_yaml(*objects) for name, objects in resources.items()}
    return {"kustomization.yaml": as_yaml(kustomization), **written}


def _secrets(stack: Stack) -> list[Json]:
    made: list[Json] = []
    for each in stack.services:
        ca = [secrets.CA_KEY] if stack.tls and each.is_gateway else []
        made.append({"name": f"{each.label}-keys", "files": [secrets.private_key(each), *ca]})
        made.append({"name": f"{each.label}-env", "envs": [secrets.env_file(each)]})
        if variables := sorted(each.needs.variables):
            made[-1]["files"] = [secrets.variable_file(name) for name in variables]
        if each.files:
            paths = [secrets.secret_file(name) for name in each.files]
            made.append({"name": f"{each.label}-files", "files": paths})
    if stack.tenants:
        made.append({"name": POSTGRES, "files": [secrets.POSTGRES_PASSWORD]})
        made.append({"name": DATABASES, "files": [secrets.POSTGRES_SCRIPT]})
    return made


def _public(stack: Stack) -> list[Json]:
    made = [
        {"name": "enrolled", "files": [secrets.public_key(each) for each in stack.services]},
        {"name": "gateway-key", "files": [secrets.public_key(stack.gateway)]},
    ]
    return [*made, {"name": "mesh-ca", "files": [secrets.CA_CERTIFICATE]}] if stack.tls else made


def _object(version: str, kind: str, name: str, **spec: Any) -> Json:
    head = {"apiVersion": version, "kind": kind, "metadata": {"name": name}}
    return {**head, "spec": spec} if spec else head


def _selector(name: str) -> Json:
    return {"matchLabels": {_NAME: name}}


class _Volumes:
    def __init__(self) -> None:
        self.volumes: dict[str, Json] = {}
        self.mounts: list[Json] = []

    def scratch(self, name: str, place: str) -> None:
        self.volumes[name] = {"name": name, "emptyDir": {}}
        self.mounts.append({"name": name, "mountPath": place})

    def secret(self, name: str, place: str, key: str = "") -> None:
        self._mount(name, {"secret": {"secretName": name, "defaultMode": 0o440}}, place, key)

    def public(self, name: str, place: str, key: str = "") -> None:
        self._mount(name, {"configMap": {"name": name}}, place, key)

    def _mount(self, name: str, source: Json, place: str, key: str) -> None:
        self.volumes[name] = {"name": name, **source}
        part = {"subPath": key} if key else {}
        self.mounts.append({"name": name, "mountPath": place, **part, "readOnly": True})


def _resources(name: str, processes: int) -> Json:
    shares = processes + (name == GATEWAY)  # The search model needs as much as a process.
    requests = {"cpu": f"{250 * processes}m", "memory": f"{256 * shares}Mi"}
    return {"requests": requests, "limits": {"memory": f"{shares}Gi"}}


def _pod(
    stack: Stack, user: int, container: Json, volumes: _Volumes, processes: int = 1, **spec: Any
) -> Json:
    volumes.scratch("tmp", "/tmp")
    resources = _resources(container["name"], processes)
    rest = {"resources": resources, "securityContext": _CONFINED, "volumeMounts": volumes.mounts}
    return {
        "metadata": {"labels": {_NAME: container["name"], _PART: stack.name}},
        "spec": {
            **spec,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # A Service named moot would set MOOT_PORT.
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": user,
                "runAsGroup": user,
                "fsGroup": user,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container | rest],
            "volumes": list(volumes.volumes.values()),
        },
    }


def _ports(service: StackService) -> dict[str, int]:
    return {"http": service.port} | ({"grpc": service.grpc_port} if service.grpc_port else {})


def _volumes(stack: Stack, service: StackService) -> _Volumes:
    volumes = _Volumes()
    volumes.scratch("state", STATE)
    volumes.secret(f"{service.label}-keys", f"{STATE}/keys")
    volumes.public("enrolled" if service.is_gateway else "gateway-key", f"{STATE}/trusted")
    if stack.tls and not service.is_gateway:
        # The runtime would make this folder root's, and the pod's own certificate goes there.
        volumes.scratch("tls", f"{STATE}/tls")
        volumes.public("mesh-ca", f"{STATE}/tls/ca.crt", "ca.crt")
    for name, place in service.files.items():
        volumes.secret(f"{service.label}-files", place, name)
    return volumes


def _moot_pod(stack: Stack, service: StackService) -> Json:
    def probe(path: str, period: int, failures: int) -> Json:
        get = {"path": path, "port": "http", "scheme": "HTTPS" if stack.tls else "HTTP"}
        times = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
        return {"httpGet": get, **times}

    container = {
        "name": service.label,
        "image": stack.image,
        "args": [literal(word) for word in service.arguments],
        "env": [{"name": name, "value": literal(text)} for name, text in service.env.items()],
        "envFrom": [{"secretRef": {"name": f"{service.label}-env"}}],
        "ports": [{"name": name, "containerPort": port} for name, port in _ports(service).items()],
        "startupProbe": probe("/healthz", 2, 90),
        # Not /readyz: a restart does nothing for a store that is away.
        "livenessProbe": probe("/healthz", 10, 6),
        "readinessProbe": probe("/readyz", 5, 2),
    }
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spec: Json = {
        "terminationGracePeriodSeconds": service.stop_timeout,
        "topologySpreadConstraints": [
            {
                **spread,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": _selector(service.label),
            }
        ],
    }
    if service.is_gateway:
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING)]}}}
        spec["terminationGracePeriodSeconds"] += _UNLISTING
        spec["hostname"] = service.label  # Its certificate has its host name.
    return _pod(stack, USER, container, _volumes(stack, service), service.processes, **spec)


def _service(stack: Stack, service: StackService) -> list[Json]:
    name, selector = service.label, _selector(service.label)
    busy = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 200}}
    objects = [
        _object(
            "apps/v1",
            "Deployment",
            name,
            replicas=_REPLICAS,
            selector=selector,
            strategy={"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
            template=_moot_pod(stack, service),
        ),
        _object("policy/v1", "PodDisruptionBudget", name, maxUnavailable=1, selector=selector),
        _object(
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            name,
            scaleTargetRef={"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
            minReplicas=_REPLICAS,
            maxReplicas=_MOST_REPLICAS,
            # Twice the request is half a core, and one process can use a whole one.
            metrics=[{"type": "Resource", "resource": busy}],
        ),
    ]
    return [*objects, _address(name, _ports(service))] if service.is_gateway else objects


def _address(name: str, ports: dict[str, int]) -> Json:
    listed = [{"name": each, "port": port} for each, port in ports.items()]
    return _object("v1", "Service", name, selector={_NAME: name}, ports=listed)


def _network(stack: Stack) -> list[Json]:
    """Nothing gets in but callers to the gateway, and the mesh's own pods to each other."""

    def policy(name: str, pods: Json, *ingress: Json) -> Json:
        spec = {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": list(ingress)}
        return _object("networking.k8s.io/v1", "NetworkPolicy", name, **spec)

    own = [{"podSelector": {"matchLabels": {_PART: stack.name}}}]
    policies = [policy("default.deny", {})]
    for each in stack.services:
        ports = [{"port": port} for port in _ports(each).values()]
        rule = {"ports": ports} if each.is_gateway else {"from": own, "ports": ports}
        policies.append(policy(each.label, _selector(each.label), rule))
    if stack.tenants:
        rule = {"from": own, "ports": [{"port": 5432}]}
        policies.append(policy(POSTGRES, _selector(POSTGRES), rule))
    return policies


def _password(variable: str) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": POSTGRES, "key": "password"}}}


def _database(stack: Stack) -> list[Json]:
    data, volumes = "/var/lib/postgresql/data", _Volumes()
    volumes.scratch("socket", "/var/run/postgresql")
    volumes.mounts.append({"name": "data", "mountPath": data})
    container = {
        "name": POSTGRES,
        "image": POSTGRES_IMAGE,
        "args": stack.postgres_arguments(_MOST_REPLICAS + 1),
        "env": [_password("POSTGRES_PASSWORD"), {"name": "PGDATA", "value": f"{data}/cluster"}],
        "readinessProbe": {"exec": {"command": ["pg_isready", "-q", "-h", "127.0.0.1"]}},
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    server = _object(
        "apps/v1",
        "StatefulSet",
        POSTGRES,
        serviceName=POSTGRES,
        selector=_selector(POSTGRES),
        template=_pod(stack, POSTGRES_USER, container, volumes),
        volumeClaimTemplates=[{"metadata": {"name": "data"}, "spec": claim}],
    )
    return [server, _address(POSTGRES, {POSTGRES: 5432}), _databases(stack)]


def _databases(stack: Stack) -> Json:
    volumes = _Volumes()
    volumes.secret(DATABASES, "/run/databases")
    wait = f"until pg_isready -q -h {POSTGRES}; do sleep 1; done"
    psql = f"psql -h {POSTGRES} -U postgres -q -v ON_ERROR_STOP=1 -f /run/databases/databases.sql"
    container = {
        "name": DATABASES,
        "image": POSTGRES_IMAGE,
        "command": ["sh", "-c", f"{wait}; exec {psql}"],
        "env": [_password("PGPASSWORD")],
    }
    # A Job cannot be changed, so other tenants make another Job.
    tenants = hashlib.sha256(" ".join(each.name for each in stack.tenants).encode()).hexdigest()
    return _object(
        "batch/v1",
        "Job",
        f"{DATABASES}-{tenants[:8]}",
        ttlSecondsAfterFinished=60,
        activeDeadlineSeconds=900,
        template=_pod(stack, POSTGRES_USER, container, volumes, restartPolicy="OnFailure"),
    )


def finish(stack: Stack, into: Path) -> list[str]:
    """Say what is still to be supplied. Until it is, kustomize refuses to build."""
    missing = set()
    for service in stack.services:
        for name, is_needed in service.needs.variables.items():
            path = into / secrets.variable_file(name)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not is_needed:
                write_once(path, b"")  # An empty variable takes its default.
            elif not (path.exists() and path.stat().st_size):
                missing.add(name)
    paths = {name: into / secrets.variable_file(name) for name in sorted(missing)}
    return [
        f'give {name} a value: printf %s "${name}" > {shlex.quote(str(path))}'
        for name, path in paths.items()
    ]


def next_steps(stack: Stack, into: Path) -> list[str]:
    dockerfile, context = into / "Dockerfile", os.path.relpath(stack.folder)
    return [
        shlex.join(["docker", "build", "-f", str(dockerfile), "-t", stack.image, context]),
        f"docker push {stack.image}"
        if "/" in stack.image
        else "(load that image into the cluster)",
        shlex.join(["kubectl", "apply", "-k", str(into)]),
    ]
