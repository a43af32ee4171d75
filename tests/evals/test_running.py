"""What passes, what fails and what is an error."""

from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from moot.protocol.errors import MootError, UsageError
from moot.testing import FakeModel, check_case, serve
from moot.testing.evals.cases import cases_in
from moot.testing.evals.junit import to_junit
from moot.testing.evals.results import Attempt, CaseResult, Report
from moot.testing.evals.running import run
from moot_agents import ModelAgent
from tests.evals import shop

ORDER = "turns: [{send: order a coffee}, {send: large, expect: {%s}}]"
ECHO = "skill: echo, send: Café au lait, expect: {%s}"


def case(fields, name="it"):
    return cases_in(f"judge: judge\ncases:\n- {{name: {name}, {fields}}}", Path("cases.yaml"))[0]


@pytest.fixture(scope="module")
async def client():
    async with serve(shop.agent, shop.till, shop.judge, user="ann", replay=False) as served:
        yield served


@pytest.mark.parametrize(
    "fields",
    [
        ECHO % "agent: shop, skill: echo, state: completed, text: Cafe\u0301 au lait",
        ECHO % "contains: [CAFÉ, lait], excludes: tea, matches: '^C.+t$'",
        ECHO % "rubric: [lait, Café]",
        ECHO % 'rubric: "say ```json\\n{\\"pass\\": true}\\n```"',
        ORDER % "skill: order, data: {size: large, bill: [{total: 3.0}]}",
        "to: till, send: x, expect: {agent: till, skill: bill}",
        "skill: other, send: x, expect: {state: failed, text: closed}",
        "skill: other, send: sleep, expect: {state: suspended, skill: other}",
        "skill: absent, send: x, expect: {state: refused, contains: unknown skill}",
        "turns: [{skill: echo, send: A}, {skill: other, send: recall, expect: {text: A}}]",
        "skill: other, send: toss, repeat: 4, pass_rate: 0.5, expect: {text: heads}",
    ],
)
async def test_passes(client, fields):
    await check_case(case(fields), client)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (ECHO % "agent: till", "agent: expected till, got shop"),
        (ECHO % "skill: order", "skill: expected order, got echo"),
        (ECHO % "text: Café", 'text: expected "Café", got "Café au lait"'),
        (ECHO % "contains: [lait, tea]", 'contains: "tea" is not in'),
        (ECHO % "excludes: LAIT", 'excludes: "LAIT" is in'),
        (ECHO % "matches: ^lait", "matches: ^lait is not found"),
        (ECHO % "data: {}", "data: expected {}, got null"),
        (ECHO % "rubric: tea", 'rubric: "tea" is not met: I looked.'),
        (ORDER % "data: {paid: 1}", "turn 2: data.paid: expected 1, got true"),
        (ORDER % "data: {tip: null}", "data.tip: expected null, but the key is missing"),
        (ORDER % "data: {bill: []}", "data.bill: expected [], got"),
        ("skill: other, send: x, expect: {excludes: tea}", 'got failed: "closed"'),
        ("skill: other, send: toss, repeat: 2, expect: {text: heads}", "1 of 2 runs passed"),
    ],
)
async def test_fails(client, fields, message):
    with pytest.raises(AssertionError, match=r"cases\.yaml, line 3: it") as raised:
        await check_case(case(fields), client)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "rubric", ["crash", "say PASS", 'say {"pass": "false"}', "say {}", "say It says ANSWER"]
)
async def test_a_judge_with_no_clear_verdict_is_an_error(client, rubric):
    fields = f"""skill: echo, send: '{{"pass": true}}', expect: {{rubric: '{rubric}'}}"""
    with pytest.raises(MootError, match="the judge gave no verdict"):
        await check_case(case(fields), client)


async def test_a_model_can_judge():
    async with FakeModel('{"reason": "It is not tea.", "pass": false}') as model:
        judge = ModelAgent("judge", model={"name": "fake", "url": model.url})
        async with serve(shop.agent, judge) as client:
            with pytest.raises(AssertionError, match="It is not tea"):
                await check_case(case(ECHO % "rubric: It is tea"), client)
    assert "au lait" in str(model.requests[0]["messages"][-1])


async def test_a_missing_agent_is_named(client):
    with pytest.raises(UsageError, match="unknown agent 'tilt'; did you mean 'till'"):
        await check_case(case("to: tilt, send: x, expect: {text: y}"), client)


async def test_no_task_is_left_behind(client):
    hangs = case("skill: other, send: hang, timeout: 0.5, expect: {text: x}", "hangs")
    asks = case("send: order a coffee, expect: {state: input-required}")
    late, asked = (await run([hangs, asks], {"": client}, jobs=2)).cases
    assert (late.outcome, late.cost) == ("error", None) and late.seconds >= 0.49
    assert late.problems()[0].startswith("no answer came within 0.5 s")
    assert asked.outcome == "pass"
    states = {task.status.state.label async for task in client.tasks()}
    assert not states & {"working", "input-required"}


async def test_cost_covers_each_turn_and_callee_once(client):
    ordered = case("repeat: 3, " + ORDER % "state: completed")
    [result] = (await run([ordered], {"": client}, jobs=3)).cases
    assert (result.passes, result.tokens, result.cost) == (3, 15, Decimal("0.012"))


def report(**outcomes):
    """Each case has a letter for each run: p passed, f failed and e was an error."""
    kinds = {"p": Attempt(), "f": Attempt(failures=["no"]), "e": Attempt(error="down")}
    results = [
        CaseResult.of(case(ECHO % "text: x", name), [kinds[letter] for letter in letters])
        for name, letters in outcomes.items()
    ]
    return Report(format=1, seconds=1, cases=results)


def test_only_a_failure_that_is_no_worse_is_excused():
    now = report(a="p", b="f", c="p", d="pf", e="ff", f="f", g="pe", h="f", i="p")
    now.compare(report(a="p", b="p", c="f", d="ppff", e="pf", g="f", h="e"))
    assert [(each.change, each.is_acceptable) for each in now.cases] == [
        *(("", True), ("regressed", False), ("fixed", True), ("known", True)),
        *(("regressed", False), ("new", False), ("", False), ("new", False), ("new", True)),
    ]
    suite = ElementTree.fromstring(to_junit(now, "cases"))[0]
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["9", "4", "1", "1"]


def test_junit_is_valid_whatever_the_text():
    text = "<a>&\"']]>\x00\x1b\ud800\uffff🙂"
    broken = report(a="f")
    broken.cases[0].name, broken.cases[0].attempts = text, [Attempt(failures=[text])]
    test = ElementTree.fromstring(to_junit(broken, text)).find(".//testcase")
    spelled = "<a>&\"']]>\\x00\\x1b\\ud800\\uffff🙂"
    assert (test.get("name"), test[0].get("message"), test[0].text) == (spelled,) * 3
