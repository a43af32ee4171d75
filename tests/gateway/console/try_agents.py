"""The agents that the tests of the Try page talk to."""

import asyncio
from datetime import date
from typing import Annotated

from msgspec import Meta, Struct

from moot import Agent, Context, Part
from moot.tools.form import confirm

# The story stops half way until this is set.
go_on = asyncio.Event()
bookings = []


def office(name="office"):
    agent = Agent(name, "Runs errands.")

    @agent.skill()
    async def purge(ctx: Context):
        """Delete two files, each with leave."""
        gone = [n for n in "ab" if (await confirm(ctx.ask, "Allow?", "delete", {"path": n}))[0]]
        return f"Deleted [{' '.join(gone)}]"

    @agent.skill()
    async def nap(ctx: Context):
        """Sleep for a day."""
        await ctx.sleep(86_400)

    @agent.skill()
    async def story(ctx: Context):
        """Tell a story."""
        await ctx.ask("The password?", auth=True)
        hero = (await ctx.ask("About whom?")).text
        await ctx.write("Once ")
        await ctx.write(hero)
        await go_on.wait()
        await ctx.write(" won.")

    @agent.skill()
    async def drone(ctx: Context):
        """Speak and never end."""
        await ctx.write("one ")
        await ctx.write("two")
        await asyncio.Future()

    @agent.skill(examples=["write the quarterly report please"])
    async def report(ctx: Context):
        """Write a report."""
        await ctx.artifact([Part(data={"n": n}) for n in range(7)], name="rows")
        file = Part(text='{"ok": true}', filename="report.json")
        return [file, Part(text="I made the report."), Part(text=r"See C:\dir\_x\*.txt")]

    @agent.skill()
    async def poll(ctx: Context):
        """Ask for a rating."""
        return f"Rated {(await ctx.ask('Stars?', schema={'type': 'integer', 'maximum': 5})).data}"

    return agent


class Contact(Struct):
    phone: Annotated[str, Meta(pattern=r"^\d+$")]
    floors: list[int] = []


def diner():
    agent = Agent("diner", "Takes restaurant reservations.")

    @agent.skill(examples=["book a table for dinner"])
    async def book_table(
        ctx: Context,
        day: date,
        guests: Annotated[int, Meta(gt=0)],
        name: Annotated[str, Meta(min_length=2)],
        contact: Contact | None = None,
    ):
        """Book a table."""
        bookings.append(name)
        return f"Table for {guests} on {day} for {name}"

    return agent
