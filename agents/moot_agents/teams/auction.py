"""An auction gives a task to the member that bids highest: the Contract Net protocol."""

import asyncio
from contextlib import suppress
from typing import Any

from moot import CallFailed, Reply
from moot_agents.parts import relay
from moot_agents.teams import options
from moot_agents.teams.team_run import ResolvedMember, TeamRun, as_text, quoted, shape, spelt_out

SUMMARY = "Gives a task to whichever of its members bids highest for it."
AUCTION = "urn:moot:ext:auction:v1"


class AuctionOptions(options.TeamOptions):
    bid_timeout: options.Seconds = 5


async def run(team: TeamRun, rules: AuctionOptions) -> None:
    members = await team.resolve(rules.members)
    fits = await _fits(team, members)
    offers = await asyncio.gather(
        *(
            _cfp(team, member, fit, rules.bid_timeout)
            for member, fit in zip(members, fits, strict=True)
        )
    )
    acts = [{"member": member.name, **offer} for member, offer in zip(members, offers, strict=True)]
    bids = {
        member: offer["bid"]
        for member, offer in zip(members, offers, strict=True)
        if "bid" in offer
    }
    queue = sorted(bids, key=lambda member: -bids[member])  # Equal bids stay in the members' order.

    # The others are turned down only at the end, since each may yet have to stand in.
    while queue:
        winner = queue.pop(0)
        await team.ctx.status(f"Awarded to {winner.name}, which bid {bids[winner]:g}")
        reply = await team.try_ask(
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
            await asyncio.gather(
                *(_turn_down(team, member, rules.bid_timeout) for member in losers)
            )
            acts += [{"member": member.name, "act": "reject-proposal"} for member in losers]
            return await team.close(f"Done by {winner.name}.", winner=winner.name, acts=acts)
        if team.in_doubt:
            raise team.failure("The work was cut off")
    for offer in offers:
        if offer["act"] == "refuse":
            team.note_missing(offer["reason"])
    raise team.failure("Every bidder failed" if bids else "Nobody bid")


async def _fits(team: TeamRun, members: list[ResolvedMember]) -> list[float]:
    """One judge rates every member, so that their bids can be compared."""
    request = team.ctx.message.parts
    rating = {"type": "number", "minimum": 0, "maximum": 1}
    about = "\n".join(member.about for member in members)
    answer = await team.ask_model(
        "Rate how well each member suits the request, from 0 (not at all) to 1.",
        [
            quoted("Members", about),
            quoted("Request", spelt_out(request)),
        ],
        fit=shape(**{member.name: rating for member in members}),
    )
    if answer is not None:
        return [answer["fit"][member.name] for member in members]
    return await team.fits(members, as_text(request))


async def _cfp(team: TeamRun, member: ResolvedMember, fit: float, timeout: float) -> dict[str, Any]:
    if not _takes_part(member):  # It would take a cfp for the task itself, so we bid on its behalf.
        return {"act": "propose", "bid": round(max(fit, 0.01), 6)}  # the usual bid, with no load
    try:
        reply = await _tell(
            team, member, team.ctx.message.parts, {"act": "cfp", "fit": fit}, timeout
        )
    except CallFailed as failure:
        reason = member.masked(failure.reason)
        return {"act": "refuse", "reason": f"no bid from {member.name}: {reason}"}
    match reply.metadata.get(AUCTION):
        case {"act": "propose", "bid": int(bid) | float(bid)} if abs(bid) < 1e300:
            return {"act": "propose", "bid": bid}
    return {"act": "refuse", "reason": f"{member.name} refused: {member.masked(reply.text)[:500]}"}


async def _turn_down(team: TeamRun, member: ResolvedMember, timeout: float) -> None:
    if _takes_part(member):
        with suppress(CallFailed):  # A courtesy, which must not hold up the result.
            await _tell(team, member, "Not this time.", {"act": "reject-proposal"}, min(timeout, 1))


async def _tell(
    team: TeamRun, member: ResolvedMember, content: Any, act: dict[str, Any], timeout: float
) -> Reply:
    return await team.ctx.call(
        content,
        agent=member.agent,
        skill=member.skill,
        metadata={AUCTION: {**act, "auction": team.ctx.task_id}},
        timeout=timeout,
    )


def _takes_part(member: ResolvedMember) -> bool:
    return AUCTION in member.extensions
