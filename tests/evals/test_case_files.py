"""Reading a file of cases, and adding to one."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moot.protocol.errors import UsageError
from moot.testing import read_cases
from moot.testing.evals.adding import with_case
from moot.testing.evals.cases import cases_in

FILE = Path("cases.yaml")
START = "cases:\n  - name: one\n    send: hi\n"
ONE = START + "    expect: {text: ho}\n"
NEW = {"name": "two", "send": "no", "expect": {"text": "a\nb"}}
ADDED = '- name: two\n  send: "no"\n  expect:\n    text: |-\n      a\n      b\n'


def test_text_is_taken_as_it_is_written():
    text = """
repeat: 3
cases:
  - &first
    name: 1.10
    send: no
    data: {no: "no", at: 12:30, day: 2026-01-02, n: [0, -1.5, 2.0, True, null], hex: 0x1F}
    expect: {text: 007, contains: [null, off], state: [completed, input-required]}
  - <<: *first
    name: "\\ud83d\\ude42"
    repeat: 1
"""
    first, second = cases_in(text, FILE)
    [turn] = first.turns
    assert (first.name, first.line, first.repeat, turn.parts[0].text) == ("1.10", 4, 3, "no")
    assert turn.parts[1].data == {
        **{"no": "no", "at": "12:30", "day": "2026-01-02", "hex": "0x1F"},
        "n": [0, -1.5, 2.0, True, None],
    }
    assert (turn.expect.text, turn.expect.contains) == ("007", ("null", "off"))
    assert (second.name, second.repeat, second.turns) == ("🙂", 1, first.turns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "line 1: cases: there is none"),
        ("- name: one\n", "line 1: expected keys with values, such as `cases: …`"),
        ("case: []\n", "line 1: unknown key 'case'; did you mean 'cases'?"),
        (START, "line 2: cases[0]: the case expects nothing"),
        (START + "    expect: {}\n", "line 2: cases[0]: the case expects nothing"),
        (START + "    expect:\n    text: ho\n", "line 5: cases[0]: unknown key 'text'"),
        (START + "    expect:\n      contain: a\n", "line 5: cases[0].expect: unknown key 'cont"),
        (START + "    expect: {contains: []}\n", "line 4: cases[0].expect.contains: the list is"),
        (START + "    expect: {contains: ''}\n", "line 4: cases[0].expect.contains: the text is"),
        (START + "    expect:\n      text: #1\n", "line 5: cases[0].expect.text: it has no value"),
        (START + "    expect:\n      text: a #1\n", "line 5: cases[0].expect.text: ` #` begins"),
        (START + "    expect:\n      text: !a b\n", "line 5: cases[0].expect.text: text that beg"),
        (START + "    expect: {text: {a: b}}\n", "line 4: cases[0].expect.text: expected text"),
        (START + "    expect: {state: done}\n", "line 4: cases[0].expect.state: unknown state"),
        (START + "    expect: {matches: (}\n", "line 4: cases[0].expect.matches: not a regular"),
        (START + "    expect: {data: }\n", "line 4: cases[0].expect.data: it has no value"),
        (ONE + "    send: again\n", "line 5: cases[0]: the key 'send' is written twice"),
        (ONE + "    data: {a: 1, a: 2}\n", "line 5: cases[0].data: the key 'a' is written twice"),
        (
            ONE + "    data: {land: NO}\n",
            "line 5: cases[0].data.land: NO is ambiguous; write false",
        ),
        (ONE + "    data: [1.10]\n", "line 5: cases[0].data[0]: 1.10 is ambiguous; write 1.1 for"),
        (ONE + "    data: {zip: 01234}\n", "line 5: cases[0].data.zip: 01234 is ambiguous"),
        (ONE + "    data: &a [*a]\n", "nested more than 50 levels deep"),
        (ONE + "    repeat: 1.5\n", "line 5: cases[0].repeat: expected a whole number from 1 to"),
        (ONE + "    pass_rate: 80%\n", "line 5: cases[0].pass_rate: expected a number from"),
        (ONE + "    files: absent.png\n", "line 5: cases[0].files: cannot read"),
        (ONE + "    turns: []\n", "line 3: cases[0].send: in a case with `turns`"),
        (ONE + ONE[7:], "line 5: cases[1].name: the case on line 2 is also named 'one'"),
        (ONE + "    skill: a: b\n", "line 5: not valid YAML"),
        (ONE.replace("name: ", "name:\xa0"), "line 2 has an invisible character"),
        (START + "    expect: {excludes: “a”}\n", "line 4: cases[0].expect.excludes: curly quotes"),
        (ONE + "\tskill: a\n", "line 5: not valid YAML"),
        (ONE + "---\n" + ONE, "line 5: not valid YAML"),
        (ONE + "    skill: \x1b\n", "line 5: it has a control character"),
        (ONE + '    skill: "\\UFFFFFFFF"\n', "line 5: not valid YAML"),
        ("cases:\n  - send: a\n", "line 2: cases[0]: a case needs a `name`"),
        ("cases:\n  - name: a\n", "line 2: cases[0]: there is nothing to send"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_field(tmp_path, text, message):
    (path := tmp_path / "cases.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(UsageError) as raised:
        read_cases(path)
    assert str(raised.value).startswith(f"{path}, line ") and message in str(raised.value)


def indented(spaces):
    return "".join(" " * spaces + line for line in ADDED.splitlines(keepends=True))


@pytest.mark.parametrize(
    ("before", "added", "after"),
    [
        ("", "cases:\n" + indented(2), ""),
        ("# Ours.\njudge: j\n", "cases:\n" + indented(2), ""),
        ("cases:  # none yet\n", indented(2), "judge: j\n"),
        (ONE + "    # why\n", indented(2), "\n# Who judges.\njudge:   'j'  # a model\n"),
        ("cases:\n- {name: a,   send: b, expect: {text: c}}  # x\n", ADDED, "...\n"),
        (ONE + "\n  # Next.\n" + ONE[7:].replace("one", "b"), "\n" + indented(2), ""),
        (START + "    expect:\n      text: |\n        # a\n", indented(2), ""),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_adding_changes_nothing_else(before, added, after, newline):
    newline = newline if before else "\n"
    changed = with_case((before + after).replace("\n", newline), FILE, NEW)
    assert changed == (before + added + after).replace("\n", newline)


@pytest.mark.parametrize(
    "text",
    [
        ONE.rstrip(),
        "cases: []  # soon\n",
        '{"cases": []}',
        "cases: [{name: a, send: b, expect: {text: c}},]\n",
        "cases:\n  -\n    name: a\n    send: b\n    expect: {text: c}\n",
    ],
)
def test_adding_to_other_layouts(text):
    assert [case.name for case in cases_in(with_case(text, FILE, NEW), FILE)][-1] == "two"


TRAPS = st.sampled_from(
    ["no", "1.10", "089", "1e3", "a #1", "<<", " a\n", "\n b", "~", "!", "“a”", ""]
)
TEXT = TRAPS | st.text()
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=30, deadline=None, database=None, derandomize=True)
@given(TEXT, DATA)
def test_what_is_added_is_read_back(text, data):
    case = {"name": "two", "send": text, "data": [data], "expect": {"text": text}}
    [turn] = cases_in(with_case(ONE, FILE, case), FILE)[-1].turns
    assert (turn.parts[0].text, turn.parts[1].data, turn.expect.text) == (text, [data], text)
