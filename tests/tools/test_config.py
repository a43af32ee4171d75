import json

import pytest

from moot.protocol.errors import UsageError
from moot.tools.config import expand, read_server, read_servers_file


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "either `command`"),
        ({"command": "a", "url": "http://h"}, "either `command`"),
        ({"comand": "a"}, "did you mean 'command'"),
        ({"command": "a", "args": "-v"}, "args: expected `array`"),
        ({"command": "a", "headers": {"A": "b"}}, "`headers` does not go with `command`"),
        ({"command": "a", "type": "sse"}, "`type` does not go with `command`"),
        ({"url": "http://h", "env": {"A": "b"}}, "`env` does not go with `url`"),
        ({"url": "localhost:8000"}, "url: expected an address"),
        ({"url": "http://h:port"}, "url: expected an address"),
    ],
)
def test_a_mistake_in_an_entry_is_named(entry, problem):
    with pytest.raises(UsageError, match=f"^here: .*{problem}"):
        read_server(entry, "here")


def test_an_empty_secret_file_is_named(tmp_path):
    (path := tmp_path / "key").write_text("\n")
    server = read_server({"url": "http://h", "headers": {"X-Key": f"${{file:{path}}}"}}, "here")
    with pytest.raises(UsageError, match=f"here: the file {path} is empty"):
        expand(server, "here")


def test_a_header_that_cannot_be_sent_is_refused_without_its_value(monkeypatch):
    monkeypatch.setenv("KEY", "hunter22\nmore")
    with pytest.raises(UsageError, match="'X-Key' must be one line") as raised:
        expand(read_server({"url": "http://h", "headers": {"X-Key": "${KEY}"}}, "s"), "s")
    assert "hunter22" not in str(raised.value)


def test_a_key_written_in_the_entry_is_a_secret_too():
    entry = {"command": "a", "env": {"API_TOKEN": "hunter22", "MODE": "verbose"}}
    assert expand(read_server(entry, "s"), "s")[1] == {"hunter22"}


def test_a_hosts_file_is_read_as_it_is(tmp_path):
    servers = {
        "files": {"type": "stdio", "command": "npx", "args": ["a,]"], "env": {"PORT": 80}},
        "web": {"type": "streamable-http", "url": "https://h//mcp", "args": [], "timeout": 9},
        "old": {"type": "sse", "serverUrl": "https://h/sse", "disabledTools": ["drop"]},
        "all": {"command": "x", "tools": ["*"], "autoApprove": ["y"]},
        "off": {"command": "${input:never}", "disabled": True},
    }
    text = json.dumps({"mcpServers": servers, "theme": "dark"}, indent=1).replace("\n", "\r\n")
    (path := tmp_path / "mcp.json").write_bytes(text.encode("utf-8-sig"))
    assert read_servers_file(path) == {
        "files": {"command": "npx", "args": ["a,]"], "env": {"PORT": "80"}},
        "web": {"url": "https://h//mcp"},
        "old": {"type": "sse", "url": "https://h/sse", "exclude": ["drop"]},
        "all": {"command": "x"},
    }


def test_an_editors_file_may_have_comments_and_its_own_variables(tmp_path):
    (path := tmp_path / ".vscode/mcp.json").parent.mkdir()
    path.write_text('{"servers": { // "mine"\n"a": {"command": "${workspaceFolder}/a",}, /* */}}')
    assert read_servers_file(path) == {"a": {"command": f"{tmp_path}/a"}}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "line 1, column 2: not valid JSON"),
        ('/* a\nb */ {"servers": {"é": [1,] "c": 2}}', "line 2, column 29: .* expecting ','"),
        ('{"é":\n NaN}', "line 2, column 2: not valid JSON"),
        ("[]", 'the key "mcpServers"'),
        ('{"mcpServers": {}}', "no server is enabled"),
        ('{"mcpServers": {"a": 1}}', "a: expected `object`"),
        ('{"mcpServers": {"a": {"args": ["x"]}}}', "a: give either"),
        ('{"servers": {"a": {"command": "${input:key}"}}}', "a: nobody can be asked"),
    ],
)
def test_a_mistake_in_a_hosts_file_is_named(tmp_path, text, problem):
    (path := tmp_path / "mcp.json").write_text(text)
    with pytest.raises(UsageError, match=f"mcp.json[:,] .*{problem}"):
        read_servers_file(path)
