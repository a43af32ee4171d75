"""What each provider's API asks of a client, through the real clients and a stand-in endpoint."""

import json
import ssl
import subprocess
import sys

import pytest

from moot import Agent, Context, MootError, Part
from moot.kit import Tool
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import ModelAgent
from moot_agents.model import Model
from moot_agents.model.endpoint import Endpoint
from moot_agents.model.errors import cut_by
from moot_agents.model.options import ModelOptions
from moot_agents.model.tool_schemas import acceptable
from tests.agents.model.talking import reason, result
from tests.support.model_server import Calls, Chunks, ModelServer, Refuses, Says, chunk
from tests.support.self_signed import self_signed

NAMES = {
    "chat": "stand-in",
    "responses": "gpt-5.6",
    "anthropic": "claude-sonnet-4-6",
    "gemini": "gemini-3-flash-preview",
}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
EITHER = {
    "anyOf": [
        {"properties": {"id": {"type": "integer"}, "tags": {"type": "array"}}, "required": ["id"]},
        {"$ref": "#/$defs/Named"},
    ],
    "$defs": {
        "Named": {
            "type": "object",
            "properties": {"id": {"type": "string"}, "next": {"$ref": "#/$defs/Named"}},
            "required": ["id", "next"],
        }
    },
}
NO_TOOLS = Refuses(
    400,
    "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)
ADD = ("add", {"id": 1})
each_api = pytest.mark.parametrize("api", NAMES)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module", autouse=True)
def one_authority(tmp_path_factory):
    """Google's client reads SSL_CERT_FILE three times, and fails if that variable is empty."""
    path = tmp_path_factory.mktemp("authority") / "ca.pem"
    path.write_bytes(self_signed(path.parent).pair[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(path))
        yield


@pytest.fixture(scope="module")
async def ask():
    """Run a tool loop with whichever model an entry describes."""
    agent = Agent("asker")

    @agent.skill
    async def loop(ctx: Context, entry: dict, schema: dict | None):
        model = Model.from_entry(entry, "model")
        tools = [] if schema else [Tool("add", "", input_schema=EITHER)]
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        while (
            done := await model.complete(ctx, chat, tools=tools, schema=schema, stream=True)
        ).calls:
            chat.append(done.message)
            chat += [
                {"role": "tool", "tool_call_id": call.id, "content": f"got {call.arguments}"}
                for call in done.calls
            ]
        return done.data

    async with serve(agent) as client:
        yield lambda entry, schema=None: client.send({"entry": entry, "schema": schema})


@pytest.fixture
def at(server):
    """Give the entry for one of the stand-in's APIs."""
    urls = dict.fromkeys(NAMES, server.url) | {"gemini": server.url.removesuffix("/v1")}
    return lambda api, **keys: {"api": api, "name": NAMES[api], "url": urls[api], **keys}


@each_api
@streamed_or_not
async def test_a_tool_loop(ask, server, at, api, stream):
    server.script = [Calls(ADD, ("add", {"id": 2}), text="Adding. "), "It is 3."]
    reply = await ask(at(api, stream=stream, parameters={"max_tokens": 4321}))
    assert (result(reply), reply.metadata[BUDGET]["tokens"]) == ("Adding. It is 3.", 20)
    sent = json.dumps(server.requests[1])
    assert (sent.count("got {"), sent.count("Be brief."), sent.count("4321")) == (2, 1, 1)
    assert server.requests[1].get("store") is (False if api == "responses" else None)


@each_api
async def test_checked_output(ask, server, at, api):
    server.script = [{"n": "3"}, {"n": 3}]
    assert (await ask(at(api), COUNT)).data == {"n": 3}


@streamed_or_not
@pytest.mark.parametrize(
    ("api", "finish", "cause"),
    [
        ("chat", "content_filter: RECITATION", "content filter"),
        ("chat", "function_call_filter: MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL"),
        ("chat", "a word from next year", "next year"),
        ("responses", "max_output_tokens", "limit on its output"),
        ("responses", "content_filter", "content filter"),
        ("anthropic", "max_tokens", "limit on its output"),
        ("anthropic", "refusal", "content filter"),
        ("anthropic", "pause_turn", "pause_turn"),
        ("gemini", "RECITATION", "content filter"),
        ("gemini", "MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL"),
        ("gemini", "OTHER", "OTHER"),
    ],
)
async def test_only_known_good_endings_are_success(ask, server, at, api, finish, cause, stream):
    server.script = [Says("Half of", finish=finish)]
    assert cause in reason(await ask(at(api, stream=stream)))
    assert len(server.requests) == 1


@pytest.mark.parametrize("word", [None, "", "STOP", "end_turn", "eos", "tool_calls", "stopstop"])
def test_words_for_a_finished_reply(word):
    assert cut_by(word) == ""


async def test_a_later_stop_does_not_hide_a_bad_ending(ask, server):
    server.script = [Chunks([chunk("error", content="Half"), chunk("stop")])]
    assert "an error at the endpoint" in reason(await ask(server.entry()))


@pytest.mark.parametrize(("api", "lost"), [("responses", 1), ("anthropic", 2), ("gemini", 1)])
async def test_a_stream_that_just_stops_is_asked_for_again(ask, server, at, api, lost):
    server.script = [Says("one two", cut=lost), "one two three"]
    assert result(await ask(at(api))) == "one two three"


@each_api
async def test_failures_are_told_apart(ask, server, at, api):
    server.script = [Refuses(429, headers={"retry-after": "0"}), Refuses(401, "Bad key sk-12")]
    assert reason(await ask(at(api))).endswith("refused the key (HTTP 401); check `key`")
    server.script = [Refuses(307, headers={"location": "/elsewhere"})]
    assert "redirected" in reason(await ask(at(api)))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("api", "header"),
    [("responses", "authorization"), ("anthropic", "x-api-key"), ("gemini", "x-goog-api-key")],
)
async def test_an_endpoint_gets_only_its_entrys_key(ask, server, at, api, header, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OWN_KEY", "own")
    server.otherwise = "fine"
    await ask(at(api))
    await ask(at(api, key="${OWN_KEY}"))
    assert header not in server.headers[0]
    assert server.headers[1][header].endswith("own")
    assert "ambient" not in str(server.headers)


async def test_a_model_that_the_key_may_not_use_is_no_refused_key(ask, server):
    server.script = [Refuses(403, "Project p has no access to model m", "model_not_found")]
    assert "no access to model m); check `name`" in reason(await ask(server.entry()))


@pytest.mark.parametrize(
    ("options", "api"),
    [
        ({}, "responses"),
        ({"parameters": {"max_tokens": 9, "reasoning_effort": "low"}}, "responses"),
        ({"parameters": {"seed": 1}}, "chat"),
        ({"name": "gpt-4o-search-preview"}, "chat"),
        ({"api": "chat"}, "chat"),
        ({"url": "https://api.anthropic.com/v1"}, "chat"),
    ],
)
def test_which_api_an_entry_gets(options, api, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert Endpoint(ModelOptions(**{"name": "gpt-5.6", "key": "k", **options}), None).api == api


async def test_tools_that_chat_completions_refuse_go_to_responses(ask, server):
    server.script = [NO_TOOLS, Calls(ADD), "Done."]
    assert result(await ask(server.entry(name="gpt-5.6"))) == "Done."
    assert server.paths == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]


async def test_with_no_responses_api_reasoning_is_turned_off(ask, server):
    server.has_responses = False
    server.otherwise = lambda body: "Done." if body.get("reasoning_effort") == "none" else NO_TOOLS
    assert result(await ask(server.entry(name="gpt-5.6"))) == "Done."
    asked = server.entry(name="gpt-5.6", parameters={"reasoning_effort": "high"})
    assert "Function tools with reasoning_effort" in reason(await ask(asked))


@streamed_or_not
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning_content": ""},
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm."},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x", "index": 0}]},
    ],
)
async def test_reasoning_goes_back_as_it_came(ask, server, fields, stream):
    server.script = [Calls(ADD, fields=fields), "Done."]
    assert result(await ask(server.entry(stream=stream))) == "Done."
    message = server.requests[1]["messages"][2]
    assert {key: message[key] for key in message if key.startswith("reasoning")} == fields
    assert message["content"] is None


async def test_pieces_of_reasoning_details_are_joined(ask, server):
    block = {"type": "reasoning.text", "index": 0}
    pieces = [{"text": "H"}, {"text": "m."}, {"signature": "s"}]
    call = {"index": 0, "id": "a", "function": {"name": "add", "arguments": '{"id": "\ud83d"}'}}
    events = [chunk(reasoning_details=[block | piece]) for piece in pieces]
    server.script = [Chunks([*events, chunk("tool_calls", tool_calls=[call])]), "Done."]
    assert result(await ask(server.entry())) == "Done."
    details = server.requests[1]["messages"][2]["reasoning_details"]
    assert details == [block | {"text": "Hm.", "signature": "s"}]


async def test_endless_reasoning_stops_at_the_budget(server):
    server.script = [Chunks([chunk(reasoning="word " * 10)] * 100 + [chunk("stop", content="Hi")])]
    agent = ModelAgent("thinker", model=server.entry(), agents=False)
    async with serve(agent, max_tokens=200) as client:
        assert "tokens limit" in reason(await client.send("Hello"))


@streamed_or_not
async def test_an_answer_about_think_tags_is_whole(ask, server, stream):
    server.script = [text := "Write <think> and </think> around it, and end with <|im_end|>"]
    assert result(await ask(server.entry(stream=stream))) == text


async def test_a_whole_reply_to_a_request_for_a_stream(ask, server):
    server.script = [lambda body: body.pop("stream") and "In one piece."]
    assert result(await ask(server.entry())) == "In one piece."


def test_a_choice_of_arguments_becomes_one_object():
    schema = acceptable(EITHER)
    assert (schema["type"], schema["required"]) == ("object", ["id"])
    assert schema["properties"] == {
        "id": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
        "tags": {"type": "array", "items": {}},
        "next": {"$ref": "#/$defs/Named"},
    }


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemini-2.5-pro", "gpt-4o", "deepseek-chat"])
async def test_a_recursive_schema_suits_every_family(ask, server, name):
    server.script = ["fine"]
    assert result(await ask(server.entry(name=name))) == "fine"


@each_api
async def test_an_image_is_sent(server, at, api):
    server.script = ["Seen."]
    async with serve(ModelAgent("eye", model=at(api))) as client:
        assert result(await client.send(Part(bytes=b"\x89PNG", media_type="image/png"))) == "Seen."
    assert "iVBORw" in str(server.requests[0])


async def test_an_endpoint_under_a_private_ca(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=model"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with ModelServer("fine", tls=tls) as server:
        async with serve(ModelAgent("a", model=server.entry(retry_for=0))) as client:
            assert "certificate verify failed" in reason(await client.send("Hi"))
        async with serve(ModelAgent("a", model=server.entry()), tls_ca=str(certificate)) as client:
            assert result(await client.send("Hi")) == "fine"


def test_a_parameter_that_gemini_would_never_get_is_refused():
    with pytest.raises(MootError, match="did you mean 'top_k'"):
        Model.from_entry({"name": "m", "api": "gemini", "parameters": {"topk": 1}}, "model")


def test_no_client_is_imported_before_a_request():
    code = (
        "import sys, moot_agents.teams.entry; from moot_agents import ModelAgent;"
        "ModelAgent('a', model='m'); assert not {'pydantic_ai', 'openai'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
