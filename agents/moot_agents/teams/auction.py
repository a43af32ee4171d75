"""An auction gives a task to the member that bids highest: the Contract Net protocol."""

import asyncio
from contextlib import suppress
from typing import Any

from moot import CallFailed, Reply
from moot_agents.parts import relay
from moot_agents.teams import options
from moot_agents.teams.team_run import ResolvedMember, TeamRun, as_text, quoted, shape, spelt_out

SUMMARY = "Gives a task to whichever of {} bids highest for it."
AUCTION = "urn:moot:ext:auction:v1"


class Options(options.Options):
    bid_timeout: options.Seconds = 5


async def run(team: TeamRun, rules: Options) -> None:
    seats = await team.seats(rules.members)
    fits = await _fits(team, seats)
    offers = await asyncio.gather(
        *(_cfp(team, seat, fit, rules.bid_timeout) for seat, fit in zip(seats, fits, strict=True))
    )
    acts = [{"member": seat.name, **offer} for seat, offer in zip(seats, offers, strict=True)]
    bids = {seat: offer["bid"] for seat, offer in zip(seats, offers, strict=True) if "bid" in offer}
    queue = sorted(bids, key=lambda seat: -bids[seat])  # Equal bids stay in the members' order.

    # The others are turned down only at the end, since each may yet have to stand in.
    while queue:
        winner = queue.pop(0)
        await team.ctx.status(f"Awarded to {winner.name}, which bid {bids[winner]:g}")
        reply = await team.hear(
            winner,
            "work",
            team.ctx.message.parts,
            context_id=team.thread(winner),
            metadata={AUCTION: {"act": "accept-proposal", "auction": team.ctx.task_id}},
        )
        for act in ("accept-proposal", "failure" if reply is None else "inform"):
            acts.append({"member": winner.name, "act": act})
        if reply is not None:
            await relay(team.ctx, reply.parts)
            losers = queue[: team.ctx.remaining.calls]  # A courtesy must not fail finished work.
            await asyncio.gather(*(_turn_down(team, seat, rules.bid_timeout) for seat in losers))
            acts += [{"member": seat.name, "act": "reject-proposal"} for seat in losers]
            return await team.close(f"Done by {winner.name}.", winner=winner.name, acts=acts)
    for offer in offers:
        if offer["act"] == "refuse":
            team.miss(offer["reason"])
    raise team.failure("Every bidder failed" if bids else "Nobody bid")


async def _fits(team: TeamRun, seats: list[ResolvedMember]) -> list[float]:
    """One judge rates every member, so that their bids can be compared."""
    request = team.ctx.message.parts
    rating = {"type": "number", "minimum": 0, "maximum": 1}
    members = "\n".join(seat.about for seat in seats)
    answer = await team.think(
        "Rate how well each member suits the request, from 0 (not at all) to 1.",
        [
            quoted("Members", members),
            quoted("Request", spelt_out(request)),
        ],
        fit=shape(**{seat.name: rating for seat in seats}),
    )
    if answer is not None:
        return [answer["fit"][seat.name] for seat in seats]
    return await team.fits(seats, as_text(request))


async def _cfp(team: TeamRun, seat: ResolvedMember, fit: float, timeout: float) -> dict[str, Any]:
    if not _takes_part(seat):  # It would take a cfp for the task itself, so we bid on its behalf.
        return {"act": "propose", "bid": round(max(fit, 0.01), 6)}  # the usual bid, with no load
    try:
        reply = await _tell(team, seat, team.ctx.message.parts, {"act": "cfp", "fit": fit}, timeout)
    except CallFailed as failure:
        return {"act": "refuse", "reason": f"no bid from {seat.name}: {failure.reason}"}
    match reply.metadata.get(AUCTION):
        case {"act": "propose", "bid": int(bid) | float(bid)} if abs(bid) < 1e300:
            return {"act": "propose", "bid": bid}
    return {"act": "refuse", "reason": f"{seat.name} refused: {reply.text[:500]}"}


async def _turn_down(team: TeamRun, seat: ResolvedMember, timeout: float) -> None:
    if _takes_part(seat):
        with suppress(CallFailed):  # A courtesy, which must not hold up the result.
            await _tell(team, seat, "Not this time.", {"act": "reject-proposal"}, min(timeout, 1))


async def _tell(
    team: TeamRun, seat: ResolvedMember, content: Any, act: dict[str, Any], timeout: float
) -> Reply:
    return await team.ctx.call(
        content,
        agent=seat.agent,
        skill=seat.skill,
        metadata={AUCTION: {**act, "auction": team.ctx.task_id}},
        timeout=timeout,
    )


def _takes_part(seat: ResolvedMember) -> bool:
    return AUCTION in seat.extensions
