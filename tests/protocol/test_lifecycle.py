"""The lifecycle table, and the fold that every reader of a task relies on."""

from hypothesis import given, settings
from hypothesis import strategies as st

from moot.protocol import types as t
from moot.protocol.codec import convert, dumps, loads
from moot.protocol.lifecycle import ENDED, TABLE, WAITING, Move, after, fold
from moot.protocol.types import TaskState as S

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def test_an_ended_task_takes_no_move_and_any_other_can_be_cancelled():
    for state in set(S) - {S.UNSPECIFIED}:
        allowed = {move for move in Move if after(state, move)}
        assert allowed == set() if state in ENDED else Move.CANCEL in allowed
        assert (Move.ANSWER in allowed) == (state in WAITING)
    assert {to for moves in TABLE.values() for to in moves.values()} == set(S) - {
        S.UNSPECIFIED,
        S.SUBMITTED,
    }


@seeded
@given(st.lists(st.sampled_from(Move), max_size=30))
def test_any_run_of_moves_ends_once_and_completes_only_from_work(moves):
    states = [S.SUBMITTED]
    for move in moves:
        if state := after(states[-1], move):
            assert state not in {S.COMPLETED, *WAITING} or states[-1] is S.WORKING
            states.append(state)
    assert not ENDED & set(states[:-1]) and S.SUBMITTED not in states[1:]


def chunk(name, text, append):
    return t.Event(
        artifact_update=t.ArtifactUpdate("t", "c", t.Artifact(name, [t.Part(text=text)]), append)
    )


def status(state, text):
    message = t.Message(text or "m", t.Role.AGENT, [t.Part(text=text)])
    update = t.StatusUpdate("t", "c", t.TaskStatus(state, message), {text: 1})
    return t.Event(status_update=update)


texts = st.text(max_size=3)
events = st.one_of(
    st.builds(chunk, st.sampled_from("abc"), texts, st.booleans()),
    st.builds(status, st.sampled_from([S.WORKING, S.INPUT_REQUIRED, S.COMPLETED]), texts),
)


@seeded
@given(st.lists(events, max_size=25), st.data())
def test_a_snapshot_plus_the_later_events_equals_the_final_task(later, data):
    log = [t.Event(t.Task(id="t", context_id="c", status=t.TaskStatus(S.SUBMITTED))), *later]
    stored = dumps(log)
    cut = data.draw(st.integers(1, len(log)))
    snapshot = convert(loads(dumps(fold(log[:cut]))), t.Task)
    final = fold(log)
    assert fold([t.Event(snapshot), *log[cut:]]) == final
    assert dumps(log) == stored, "folding must not change the events"
    expected = {}
    for update in filter(None, (event.artifact_update for event in later)):
        name = update.artifact.artifact_id
        expected[name] = expected.get(name, "") * update.append + update.artifact.text
    assert {artifact.artifact_id: artifact.text for artifact in final.artifacts} == expected
