"""A real S3-compatible server, SeaweedFS, on loopback. Its program is `weed`."""

import json
import socket
import subprocess
from contextlib import ExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import httpx
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.waiting import eventually

_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


@asynccontextmanager
async def s3_server(folder):
    """Give the `settings` that a service needs, and `objects()`, which lists sizes by key."""
    folder.mkdir()
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {name: each.getsockname()[1] for name, each in zip(_PORTS, held, strict=True)}
    keys = {"accessKey": "tester", "secretKey": "not-a-real-secret"}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100"]
    command += ["-master.volumeSizeLimitMB=1024", *(f"-{n}={port}" for n, port in ports.items())]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_REGION": "us-east-1",
    }
    bucket = S3Store("moot", config=variables, client_options={"allow_http": True})

    async def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.HTTPError, BaseError, OSError):
            async with httpx.AsyncClient(trust_env=False) as http:
                await http.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/moot/")
            await bucket.put_async("ready", b"yes" * 1000)
            return True

    async def objects():
        return {each["path"]: each["size"] for each in await bucket.list("files").collect_async()}

    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        await eventually(is_ready, timeout=90, what="SeaweedFS to take a write")
        yield SimpleNamespace(settings={"files": "s3://moot/files", **variables}, objects=objects)
    finally:
        process.kill()
        process.wait()
