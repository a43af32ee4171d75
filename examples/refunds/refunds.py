"""Refunds a customer: reserves the money, asks a manager, pays, and waits for the bank's word."""

import os
from datetime import timedelta

import httpx

from moot import Agent, Context, Rejected, retry

agent = Agent("refunds", "Refunds customers.")


async def bank(ctx: Context, path: str, **body: object) -> dict:
    """Call the bank. The key makes it ignore a call that a crash or a retry repeats."""
    async with httpx.AsyncClient(base_url=os.getenv("BANK_URL", "http://127.0.0.1:8790")) as http:
        response = await http.post(
            path, json=body, headers={"idempotency-key": ctx.idempotency_key}
        )
    return response.raise_for_status().json()


@agent.skill(key=lambda ctx: ctx.data["customer"])
async def refund(ctx: Context, customer: str, amount: int) -> str:
    """Refund an amount to a customer. A manager must approve more than 500."""

    async def reserve(customer: str, amount: int) -> str:
        return (await bank(ctx, "/holds", customer=customer, amount=amount))["hold"]

    async def release(hold: str) -> None:
        await bank(ctx, f"/holds/{hold}/release")

    async def pay(hold: str, callback: str) -> None:
        await bank(ctx, f"/holds/{hold}/pay", callback=callback)

    if amount <= 0:
        raise Rejected("The amount must be more than 0")
    hold = await ctx.step("reserve", reserve, customer, amount)
    await ctx.undo("reserve", release, hold)
    if amount > 500:
        question = f"Refund {amount} to {customer}?"
        try:
            answer = await ctx.ask(
                question, to="group:managers", schema=bool, timeout=timedelta(days=5)
            )
        except TimeoutError:
            raise Rejected("No manager answered in five days") from None
        if not answer.data:
            raise Rejected(f"Refused by {answer.sender}")
    callback = await ctx.callback()
    await ctx.step("pay", retry(pay, attempts=5, on=httpx.TransportError), hold, callback.url)
    return (await callback.wait()).data["receipt"]
