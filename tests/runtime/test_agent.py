"""What an author declares, and what callers then see."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import jsonschema
import msgspec
import pydantic
import pytest

import moot
import moot.testing
import moot_agents
from moot import Agent, Context, MootError, Part
from moot.protocol import errors
from moot.protocol.extensions import SCHEMAS
from moot.testing import serve

if TYPE_CHECKING:
    from moot import Reply


def test_the_public_names():
    assert set(moot.__all__) == {
        *("Agent", "Context", "Part", "Message", "Reply", "TaskState", "retry", "Client"),
        *("Rejected", "Failed", "CallFailed", "Exhausted", "MootError", "Memory"),
    }
    assert moot.testing.__all__ == [
        "Case",
        "FakeModel",
        "ServedClient",
        "check_case",
        "fake_agent",
        "read_cases",
        "serve",
    ]
    assert set(moot_agents.__all__) == {
        *("from_entry", "from_executor", "ModelAgent", "from_langgraph", "langgraph_tools"),
        *("from_openai_agent", "openai_agent_tools"),
    }
    for package in (moot, moot_agents):
        assert all(getattr(package, name) for name in package.__all__)


class Place(pydantic.BaseModel):
    city: str


async def test_typed_skills_publish_their_schema_and_refuse_bad_input():
    agent, ran = Agent("typed"), []

    @agent.skill
    def book(
        name: str,
        seats: Annotated[int, msgspec.Meta(ge=1)] = 1,
        kind: Literal["a", "b"] = "a",
        place: Place | None = None,
    ):
        ran.append(name)
        return f"{name} {seats} {kind} {place and place.city}"

    async with serve(agent) as client:
        schema = (await client.card()).extension(SCHEMAS).params["book"]
        good = {"name": "x", "seats": 2, "place": {"city": "Oslo"}}
        jsonschema.validate(good, schema)
        assert (await client.send(good)).text == "x 2 a Oslo"
        assert (await client.send("plain text")).text == "plain text 1 a None"
        for bad, field in [
            ({"seats": "two"}, "seats"),
            ({"seats": 0}, "seats"),
            ({"kind": "c"}, "kind"),
            ({"place": {}}, r"data\.place\.city: field required"),
            ({"sets": 1}, "sets"),
        ]:
            assert not jsonschema.Draft202012Validator(schema).is_valid({**good, **bad})
            with pytest.raises(errors.InvalidParams, match=field):
                await client.send({**good, **bad})
        with pytest.raises(errors.InvalidParams, match=r"data\.name"):
            await client.send({"seats": 1})
    assert ran == ["x", "plain text"]


async def test_integers_may_be_written_as_protobuf_clients_write_them():
    agent = Agent("typed")

    @agent.skill
    def add(a: int, more: list[int], pick: Literal[1, 2], scale: float):
        return repr((a, more, pick, scale))

    async with serve(agent) as client:
        given = {"a": 1.0, "more": [2.0], "pick": 2.0, "scale": 3.0}
        assert (await client.send(given)).text == "(1, [2], 2, 3.0)"
        for inexact in (1.5, 2.0**60):
            with pytest.raises(errors.InvalidParams, match=r"data\.a"):
                await client.send({**given, "a": inexact})


@dataclass
class Span:
    most: float = math.inf


class Parcel(pydantic.BaseModel):
    weight: float = 1
    value: Annotated[Decimal, pydantic.Field(gt=0)] = Decimal(1)


@dataclass
class Line:
    price: Decimal
    count: pydantic.PositiveInt = 1
    most: float = math.inf


@dataclass
class Fee:
    amount: Decimal

    def __post_init__(self):
        assert self.amount > 0


async def test_numbers_are_finite_and_keep_to_pydantics_constraints():
    agent = Agent("refunds")

    @agent.skill
    def refund(
        amount: Annotated[Decimal, pydantic.Field(allow_inf_nan=True)],
        lines: list[Line] = [],  # noqa: B006
        parcel: Parcel | None = None,
        fee: Fee | None = None,
        days: int = pydantic.Field(7, le=30),
        name: str = "",
    ):
        return f"{amount} {[line.most for line in lines]} {days} {name}"

    async with serve(agent) as client:
        good = {"amount": "9.90", "lines": [{"price": 1}], "name": "Nan"}
        assert (await client.send(good)).text == "9.90 [inf] 7 Nan"
        assert (await client.send("9.90")).text == "9.90 [] 7 "
        schema = (await client.card()).extension(SCHEMAS).params["refund"]
        jsonschema.validate(good, schema)
        assert schema["properties"]["days"]["maximum"] == 30
        for bad, problem in [
            *(({"amount": n}, "amount: .* finite") for n in ("NaN", "sNaN", "-Inf", "1e9999999")),
            ({"parcel": {"weight": "inf"}}, "parcel.weight: .* finite"),
            ({"fee": {"amount": "NaN"}}, "fee.amount: .* finite"),
            ({"lines": [{"price": "NaN"}]}, r"lines\[0\].price: .* finite"),
            ({"lines": [{"price": 1, "count": -1}]}, r"lines\[0\].count: .* greater than 0"),
            ({"days": 31}, "days: .* less than or equal to 30"),
        ]:
            with pytest.raises(errors.InvalidParams, match=problem):
                await client.send({**good, **bad})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Parcel, {"value": "0.10"}, [{"value": each} for each in ("NaN", "lots", "-5", -5)]),
        (Line, {"price": "1"}, [{"price": "Infinity"}, {"price": "1", "count": 0}]),
        ({"type": "number", "multipleOf": 0.01}, 19.99, [19.995]),
    ],
)
async def test_the_numbers_in_an_answer_are_checked(schema, good, bad):
    agent = Agent("refunds")

    @agent.skill
    async def refund(ctx: Context):
        return (await ctx.ask("How much?", schema=schema)).data

    async with serve(agent) as client:
        task_id = (await client.send("go")).task_id
        for each in bad:
            with pytest.raises(errors.InvalidParams):
                await client.send(Part(data=each), task_id=task_id)
        assert (await client.send(Part(data=good), task_id=task_id)).data == good


async def test_any_default_and_any_form_of_signature_will_do():
    agent, unset = Agent("signatures"), object()

    @agent.skill
    def defaults(
        tags: list[str] = ["a"],  # noqa: B006
        span: Span = Span(),  # noqa: B008
        place: Place = Place(city="Oslo"),  # noqa: B008
        most: float = math.inf,
        properties: int = 0,
        anything=unset,
    ):
        tags.append("b")
        return [tags, span.most == most, place, anything is unset]

    @agent.skill
    async def unresolved(ctx: Context, n: "int", /) -> "Reply":
        return n

    agent.skill(id="bound")(partial(lambda first, *, ctx, n=0: first + n, 10))
    async with serve(agent) as client:
        for _ in range(2):
            reply = await client.send("go", skill="defaults")
            assert reply.data == [["a", "b"], True, {"city": "Oslo"}, True]
        assert (await client.send({"n": 1}, skill="unresolved")).data == 1
        assert (await client.send({"n": 1}, skill="bound")).data == 11
        shown = (await client.card()).extension(SCHEMAS).params["defaults"]["properties"]
    assert [shown[name]["default"] for name in ("tags", "properties")] == [["a"], 0]


async def test_a_skill_is_chosen_by_name_by_data_or_by_text():
    agent = Agent("two")

    @agent.skill(examples=["what is the weather tomorrow"])
    async def forecast(ctx: Context):
        return ctx.skill

    @agent.skill(examples=["add these numbers"])
    async def add(ctx: Context, a: int = 0, b: int = 0):
        return ctx.skill

    async with serve(agent) as client:
        assert (await client.send("weather in Oslo")).text == "forecast"
        assert (await client.send("weather in Oslo", skill="add")).text == "add"
        assert (await client.send({"a": 1})).text == "add"


async def test_a_reply_opens_no_task_and_dedupe_can_be_turned_off():
    agent = Agent("quick", dedupe=False, input_modes=["text/*"])
    agent.skill(id="slow")(lambda ctx: "from a task")

    @agent.reply
    async def quick(ctx: Context):
        return "pong" if ctx.text == "ping" else None

    async with serve(agent) as client:
        reply = await client.send("ping")
        assert (reply.text, reply.task_id) == ("pong", "")
        ids = {(await client.send("other", message_id="same")).task_id for _ in range(2)}
        assert {task.id async for task in client.tasks()} == ids and len(ids) == 2
        with pytest.raises(errors.ContentTypeNotSupported, match="image/png"):
            await client.send(Part(bytes=b"x", media_type="image/png"))


async def test_a_card_file_wins_over_the_code(tmp_path):
    file = tmp_path / "card.json"
    texts = {
        "name": "filed",
        "description": "From the file.",
        "skills": [{"id": "one", "name": "Uno"}],
    }
    text = json.dumps(texts, indent=2).replace("\n", "\r\n")
    file.write_bytes(text.encode("utf-8-sig"))
    agent = Agent(card=file)
    agent.skill(id="one", name="One", description="From the code.")(lambda ctx: "")
    agent.skill(id="secret", listed=False)(lambda ctx: "")
    async with serve(agent) as client:
        card = await client.card()
    assert (card.name, card.description) == ("filed", "From the file.")
    assert [(skill.name, skill.description) for skill in card.skills] == [("Uno", "From the code.")]


async def test_mistakes_in_an_agent_are_named():
    with pytest.raises(MootError, match="needs a name"):
        Agent()
    agent = Agent("empty")
    with pytest.raises(MootError, match="no skill"):
        async with serve(agent):
            pass
    agent.skill(id="same")(lambda ctx: 1)
    with pytest.raises(MootError, match="two skills"):
        agent.skill(id="same")(lambda ctx: 2)
    with pytest.raises(MootError, match="not `yield`"):
        agent.skill(id="streams")(lambda ctx: (yield "a"))
