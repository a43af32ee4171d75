"""Large files through real processes, on folders and on a real S3-compatible server."""

import asyncio
import os
import shutil

import httpx
import pytest

from bench.files import growth, start_mesh
from moot.settings import MIB
from tests.support.s3 import s3_server
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop
SIZE = 128 * MIB  # A process that held it whole would grow by more than is allowed.


@pytest.fixture(scope="module")
async def bucket(tmp_path_factory):
    if shutil.which("weed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS's weed is not on PATH")
    async with s3_server(tmp_path_factory.mktemp("bucket") / "s3") as server:
        yield server


async def test_a_wrong_key_stops_the_start(services, bucket):
    with pytest.raises(AssertionError, match=r"cannot keep files in s3://moot/files: .*403"):
        await services.agent("bench.files:back", **{**bucket.settings, "AWS_ACCESS_KEY_ID": "x"})


async def test_a_killed_upload_leaves_nothing_in_a_bucket(services, bucket):
    agent = await services.agent("bench.files:back", stall_timeout=3, **bucket.settings)
    _, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(agent.url).port)
    writer.write(b"POST /files HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % SIZE)
    writer.write(bytes(9 * MIB))
    await eventually(bucket.objects)
    agent.kill()
    writer.close()
    assert await bucket.objects()
    await agent.start()

    async def is_empty():
        return not await bucket.objects()

    await eventually(is_empty)


async def test_a_file_is_streamed_and_stored_once_in_a_bucket(services, bucket):
    mesh = await start_mesh(services, **bucket.settings)
    assert max((await growth(services, mesh, SIZE)).values()) < 100
    assert sum((await bucket.objects()).values()) == 2 * SIZE


async def test_a_file_is_streamed_between_hosts_that_share_no_folder(services):
    mesh = await start_mesh(services, apart=True)
    assert max((await growth(services, mesh, SIZE)).values()) < 100
