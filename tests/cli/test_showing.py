"""How events and logs are shown, including forms that only a crash or another vendor gives."""

import sys
from pathlib import Path

from moot.protocol.extensions import ROUTE
from moot.protocol.types import (
    Artifact,
    ArtifactUpdate,
    Event,
    Message,
    Part,
    Role,
    Task,
    TaskState,
    TaskStatus,
)
from moot_cli import files
from moot_cli.access import Access
from moot_cli.supervisor import log_file
from moot_cli.view import View

WORKING = Event(task=Task(id="t", status=TaskStatus(TaskState.WORKING)))


def chunk(text, append=True):
    return Event(artifact_update=ArtifactUpdate("t", "c", Artifact("a", [Part(text=text)]), append))


def ending(text="", **more):
    artifacts = [Artifact("a", [Part(text=text)])] if text else []
    return Event(
        task=Task(id="t", status=TaskStatus(TaskState.COMPLETED), artifacts=artifacts, **more)
    )


def shown(capsys, *events):
    view = View(Access(Path(".moot")), None)
    for event in events:
        view.add(event)
    assert view.finish() == 0
    return capsys.readouterr()


def test_output_that_a_rerun_writes_again_is_printed_once(capsys):
    rerun = [chunk("one ", append=False), chunk("two "), chunk("three")]
    events = [WORKING, chunk("one "), chunk("two "), *rerun, ending("one two three")]
    assert shown(capsys, *events) == ("one two three\n", "")


def test_output_that_a_rerun_changes_is_marked_and_printed_whole(capsys):
    events = [WORKING, chunk("one two"), chunk("one ", append=False), chunk("2"), ending("one 2")]
    out, err = shown(capsys, *events)
    assert out == "one two\none 2\n" and "replaced" in err


def test_an_answer_in_a_bare_message_or_only_in_the_history_is_printed(capsys):
    answer = Message("m", Role.AGENT, [Part(text="hi"), Part(url="https://example.com/a")])
    assert shown(capsys, Event(message=answer)).out == "hi\nhttps://example.com/a\n"
    assert shown(capsys, ending(history=[answer])).out == "hi\nhttps://example.com/a\n"


def test_the_routers_question_comes_with_the_command_that_answers_it(capsys):
    metadata = {"agent": "router", ROUTE: {"reason": "unmatched"}}
    asked = Message("m", Role.AGENT, [Part(text="Which?")], "c1", metadata=metadata)
    out, err = shown(capsys, Event(message=asked))
    assert (out, err) == ("Which?\n", 'To reply: moot send --context c1 "..."\n')


def test_a_streamed_file_is_put_together_under_a_harmless_name():
    parts = [Part(bytes=b"a", filename="C:\\x\\-rf\n.png"), Part(bytes=b"b")]
    unnamed = Artifact("2", [Part(bytes=b"c", media_type="application/pdf")], name="..")
    found = list(files.files_in([Artifact("1", parts), unnamed]))
    assert found == [("rf_.png", b"ab"), ("file.pdf", b"c")]


def test_each_line_of_a_log_record_is_prefixed():
    line = '{"time": 5, "level": "error", "message": "it broke", "task": "t1", "error": "a\\nb"}'
    lines = log_file.render(log_file.parse(line) | {"service": "git"}, 4, sys.stdout).splitlines()
    expected = ["git  | error: it broke  task=t1", "git  | a", "git  | b"]
    assert [each.strip() for each in lines] == expected


def test_the_log_is_bounded_and_a_follower_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_FILE", 1000)
    log = log_file.LogFile(tmp_path, 4, echo=False)
    following = log_file.read(tmp_path, follow=True)
    assert next(following) is None
    for first in range(0, 40, 8):
        numbers = [str(number) for number in range(first, first + 8)]
        for number in numbers:
            log.tell(number)
        assert [next(following)["message"] for _ in numbers] == numbers
    log.close()
    assert sum(path.stat().st_size for path in (tmp_path / "logs").iterdir()) <= 2000
    kept = [int(record["message"]) for record in log_file.read(tmp_path, follow=False) if record]
    assert kept == list(range(kept[0], 40)) and 0 < kept[0] < 30
