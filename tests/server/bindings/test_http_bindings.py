"""JSON-RPC and REST, byte by byte."""

import asyncio

import pytest

from moot.protocol import errors as e
from moot.protocol import types as t
from moot.protocol.codec import dumps
from moot.protocol.wire import error_mapping
from moot.protocol.wire.rest import MEDIA_TYPE

JSON = "application/json"
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": "HERE"}]}


def rpc(method="GetTask", **more):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": "a"}} | more


@pytest.fixture(params=["/rpc", "/rest/message:send"])
def path(request):
    return request.param


def send_body(path, data=b"1"):
    params = {"message": MESSAGE}
    body = rpc("SendMessage", params=params) if path == "/rpc" else params
    return dumps(body).replace(b'"HERE"', data)


def error_of(response):
    return error_mapping.from_http(response.status_code, response.headers, response.content)


@pytest.mark.parametrize(("prefix", "agent"), [("", ""), ("/agents/x", "x")])
async def test_paths_with_and_without_a_slash(pipeline, prefix, agent):
    for slash in ("", "/"):
        for path in ("", "/rpc"):
            response = await pipeline.http.post(prefix + path + slash, json=rpc())
            assert response.json()["result"]["id"] == "a"
        response = await pipeline.http.get(f"{prefix}/rest/tasks/a%2Fb%3Acancel%2541{slash}")
        assert response.json()["id"] == "a/b:cancel%41"
    assert set(pipeline.admitted) == {agent}


async def test_integers_stay_exact(pipeline, path):
    response = await pipeline.http.post(path, content=send_body(path, b"[3,9007199254740993,1.0]"))
    assert b'"data":[3,9007199254740993,1.0]' in response.content


@pytest.mark.parametrize(
    "data", [b"{", b"NaN", b"1e999", b'"\xff"', b'"\\ud800"', b"[" * 20 + b"]" * 20, b"[" * 50_000]
)
async def test_bad_json_reaches_no_handler(pipeline, path, data):
    response = await pipeline.http.post(path, content=send_body(path, data))
    assert type(error_of(response)) is e.ParseError
    assert response.status_code == (200 if path == "/rpc" else 400)
    assert not pipeline.invoked


@pytest.mark.parametrize("headers", [{"content-type": "text/plain"}, {"origin": "http://page"}])
async def test_a_body_must_be_json(pipeline, path, headers):
    response = await pipeline.http.post(path, content=send_body(path), headers=headers)
    assert type(error_of(response)) is e.ContentTypeNotSupported
    assert response.status_code == (200 if path == "/rpc" else 415)


async def status_before_the_body_ends(pipeline, path, head, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", pipeline.port)
    writer.write(f"POST {path} HTTP/1.1\r\nhost: a\r\n{head}\r\n\r\n".encode() + body)
    try:
        return int((await reader.readline()).split()[1])
    finally:
        writer.close()


async def test_refusals_come_before_the_body(pipeline, path):
    assert await status_before_the_body_ends(pipeline, path, "content-length: 100001") == 413
    chunks = (b"2710\r\n" + b" " * 10_000 + b"\r\n") * 11
    assert (
        await status_before_the_body_ends(pipeline, path, "transfer-encoding: chunked", chunks)
        == 413
    )
    pipeline.refusal = e.Unauthenticated()
    assert await status_before_the_body_ends(pipeline, path, "content-length: 10") == 401


async def test_refusals_carry_their_headers(pipeline, path):
    pipeline.refusal = e.Unauthenticated()
    response = await pipeline.http.post(path, content=send_body(path))
    assert response.headers["www-authenticate"].startswith("Bearer")
    pipeline.refusal, pipeline.failure = None, e.Busy(retry_after=1.5)
    response = await pipeline.http.post(path, content=send_body(path))
    assert (response.status_code, response.headers["retry-after"]) == (429, "2")


async def test_exception_text_stays_in_the_log(pipeline, path, caplog):
    pipeline.failure = RuntimeError("hunter2")
    response = await pipeline.http.post(path, content=send_body(path))
    assert "hunter2" not in response.text
    assert "hunter2" in caplog.text
    assert str(error_of(response)).removesuffix(")").split()[-1] in caplog.text


async def test_extensions_are_echoed(pipeline, path):
    headers = [("a2a-extensions", "urn:a"), ("a2a-extensions", "urn:b")]
    response = await pipeline.http.post(path, content=send_body(path), headers=headers)
    assert response.headers["a2a-extensions"] == "urn:a, urn:b"


@pytest.mark.parametrize(
    ("method", "path", "version"),
    [("GetTask", "/rest/tasks/a", "1.0"), ("tasks/get", "/rest/v1/tasks/a", "0.3")],
)
@pytest.mark.parametrize("by", ["headers", "params"])
async def test_version_negotiation(pipeline, method, path, version, by):
    async def ask(named):
        given = {by: {"A2A-Version": named}}
        return [
            await pipeline.http.post("/rpc", json=rpc(method), **given),
            await pipeline.http.get(path, **given),
        ]

    await ask("")
    await ask(f"{version}.1")
    assert [call.version for call, _ in pipeline.invoked] == [version] * 4
    refused = await ask("9.9")
    assert [type(error_of(each)) for each in refused] == [e.VersionNotSupported] * 2
    assert refused[0].json()["id"] == 1
    other = await ask("0.3" if version == "1.0" else "1.0")
    assert f"needs A2A-Version {version}" in str(error_of(other[0]))


@pytest.mark.parametrize(
    ("body", "code", "field", "request_id"),
    [
        (rpc(jsonrpc="1.0"), -32600, "jsonrpc", 1),
        (rpc(method=None), -32600, "method", 1),
        (rpc(id=True), -32600, "id", None),
        (rpc(params="a"), -32600, "params", 1),
        (rpc(params=["a"]), -32602, "params", 1),
        (rpc(params={"call": 1}, id="x"), -32602, "id", "x"),
        (rpc("Nothing"), -32601, "method", 1),
        ({"jsonrpc": "2.0", "method": "GetTask"}, -32602, "id", None),
        ({"jsonrpc": "2.0", "method": "SubscribeToTask"}, -32600, "id", None),
        ("text", -32600, "", None),
        ([], -32600, "", None),
        ([rpc()] * 33, -32600, "", None),
    ],
)
async def test_bad_envelopes(pipeline, body, code, field, request_id):
    response = await pipeline.http.post("/rpc", json=body)
    assert (response.status_code, response.json()["id"]) == (200, request_id)
    assert (error_of(response).code, error_of(response).field) == (code, field)
    assert not pipeline.invoked


async def test_batches_and_notifications(pipeline):
    notification = {"jsonrpc": "2.0", "method": "CancelTask", "params": {"id": "a"}}
    batch = [rpc(), notification, rpc("SubscribeToTask", id=2), 5, rpc("tasks/get", id=3)]
    replies = (await pipeline.http.post("/rpc", json=batch)).json()
    outcomes = [(reply["id"], reply.get("error", {}).get("code")) for reply in replies]
    assert outcomes == [(1, None), (2, -32600), (None, -32600), (3, None)]
    assert (len(pipeline.admitted), len(pipeline.invoked)) == (5, 3)
    for body in (notification, [notification]):
        assert (await pipeline.http.post("/rpc", json=body)).status_code == 204


async def test_old_rest_lists_tasks_as_an_array(pipeline):
    listed = (await pipeline.http.get("/rest/v1/tasks?page_size=5")).json()
    assert ([task["id"] for task in listed], pipeline.request.page_size) == (["task-1"], 5)


async def test_a_person_who_opens_the_address_is_pointed_to_the_card(pipeline):
    response = await pipeline.http.get("/")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert "/.well-known/agent-card.json" in response.text


async def test_rest_paths_and_verbs(pipeline):
    assert (await pipeline.http.get("/rest/nothing")).status_code == 404
    response = await pipeline.http.delete("/rest/tasks/a/pushNotificationConfigs")
    assert (response.status_code, response.headers["allow"]) == (405, "POST, GET")
    assert (await pipeline.http.get("/rest/tasks/a:cancel")).status_code == 405
    await pipeline.http.post("/rest/tasks/a%3Acancel", json={"id": "b", "metadata": {"c": 1}})
    assert pipeline.request == t.CancelRequest("a", {"c": 1})
    assert error_of(await pipeline.http.get("/rest/tasks?pageSize=x")).field == "pageSize"


@pytest.mark.parametrize(
    ("sent", "accept", "answer"),
    [
        (JSON, "*/*", JSON),
        (f"{MEDIA_TYPE}; charset=utf-8", "*/*", MEDIA_TYPE),
        (JSON, MEDIA_TYPE, MEDIA_TYPE),
        (MEDIA_TYPE, JSON, JSON),
        (JSON, f"{MEDIA_TYPE}, {JSON}", JSON),
        (MEDIA_TYPE, f"{MEDIA_TYPE};q=0, */*", JSON),
    ],
)
async def test_rest_answers_in_the_callers_media_type(pipeline, sent, accept, answer):
    headers = {"content-type": sent, "accept": accept}
    for body in (send_body(""), b"{}"):
        response = await pipeline.http.post("/rest/message:send", content=body, headers=headers)
        assert response.headers["content-type"] == answer
