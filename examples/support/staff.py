"""A support desk's staff: two engineers who bid, and billing, which tells accounts by a topic."""

from moot import Agent, Context

network = Agent("network", "Engineer for wifi and modems.")
devices = Agent("devices", "Engineer for laptops and printers.")
billing = Agent("billing", "Deals with invoices, charges and refunds.")
accounts = Agent("accounts", "Keeps the books.")


@network.skill(id="on_call")
async def fix_network(ctx: Context) -> str:
    return "Unplug the modem for ten seconds, then move it away from the wall."


@devices.skill(id="on_call")
async def fix_device(ctx: Context) -> str:
    return "Hold the power button for ten seconds, then install any updates."


@devices.bid
def eager_when_urgent(ctx: Context, usual: float) -> float:
    return usual + 1 if "urgent" in ctx.text.casefold() else usual


@billing.skill(examples=["I want a refund", "I was charged twice"])
async def refund(ctx: Context) -> str:
    """Refund a charge."""
    invoice = (await ctx.ask("Which invoice?")).text
    await ctx.publish({"invoice": invoice}, topic="refunds")
    return f"Invoice {invoice} will be refunded."


@accounts.skill(topics=["refunds"])
async def book(ctx: Context, invoice: str) -> str:
    while True:  # Adding to a set is safe to do again after a crash.
        note = await ctx.notes.get("refunded")
        invoices = sorted({*(note.value or ()), invoice})
        if await ctx.notes.put("refunded", invoices, version=note.version):
            return "Booked."


@accounts.skill
async def total(ctx: Context) -> str:
    return f"{len((await ctx.notes.get('refunded')).value or ())} booked so far."
