"""Decides who may see and call what. Every answer comes from the policy alone, with no I/O.

When an agent calls for a user, both must pass: the agent must be allowed to delegate to the
callee, and the user must be among the callee's callers. The agent's own rights add nothing.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from moot.protocol.errors import UsageError
from moot.settings import GATEWAY, read_table, unknown_name
from moot.trust.callers import Caller
from moot.trust.keys import NAME

T = TypeVar("T")
ANY = "*"
_VIA = " via "
_DIGITS = re.compile(r"\d+")


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """One agent's table. A key that is left out comes from the table "*", else allows all."""

    callers: list[str] | None = None
    delegates: list[str] | None = None
    skills: dict[str, list[str]] = {}
    listed: bool = False  # in a closed gateway's catalogues, even to someone with no token


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    """What a policy does not name is closed, so that a misspelt name opens nothing."""

    operators: list[str] = []
    groups: dict[str, list[str]] = {}
    agents: dict[str, Rule] = field(default_factory=lambda: {ANY: Rule()})

    def allows(self, caller: Caller, agent: str, skill: str = "") -> bool:
        if caller.is_agent and not self._delegates(caller.subject, agent):
            return False
        return all(self._admits(patterns, caller) for patterns in self._lists(agent, skill))

    def is_public(self, agent: str, skill: str = "") -> bool:
        return all(ANY in patterns for patterns in self._lists(agent, skill))

    def is_operator(self, caller: Caller) -> bool:
        return not caller.is_agent and any(matches(each, caller.name) for each in self.operators)

    def asks(self, to: Sequence[str], caller: Caller, *, outright: bool = False) -> bool:
        """Return whether a question to these patterns is put to a caller.

        With `outright`, neither a group nor a wildcard counts. To work for a user is not to
        decide for them, so an agent answers only where a `via` names it, and `*` leaves agents out.
        """
        if not caller.issuer or ANY in caller.on_behalf_of:
            return False
        through = caller.subject if caller.on_behalf_of else ""
        for pattern in to:
            who, via, agent = pattern.partition(_VIA)
            is_group = _issuer(who) == "group" and not outright
            for member in self.groups.get(who.removeprefix("group:"), ()) if is_group else (who,):
                name, _, needed = (member + via + agent).partition(_VIA)
                if needed != through or (name == ANY and _issuer(caller.user) == "agent"):
                    continue
                if (name == caller.user and ANY not in name) or (
                    not outright and matches(name, caller.user)
                ):
                    return True
        return False

    def check_patterns(self, to: Sequence[str], issuers: Collection[str]) -> None:
        """Raise UsageError at any pattern that this policy could not itself hold."""
        try:
            _Reader(Policy(groups=self.groups, agents={}), issuers, ()).callers(to, "")
        except _Mistake as mistake:
            raise UsageError(mistake.problem) from None

    def is_listed(self, agent: str) -> bool:
        return self._rule(agent).listed

    def named_skills(self, agent: str) -> Collection[str]:
        return self._rule(agent).skills.keys()

    def misspelling(self, agent: str, skills: Collection[str]) -> UsageError | None:
        """A rule for a skill that the agent lacks may be meant for one that "*" now lets in."""
        named = self._rule(agent).skills
        unknown, unnamed = sorted(named.keys() - {ANY, *skills}), set(skills) - named.keys()
        if unknown and unnamed and named.get(ANY):
            return _Mistake(f"agents.{agent}.skills", unknown_name("skill", unknown[0], unnamed))
        return None

    def closing_unnamed_skills(self, agent: str) -> "Policy":
        rule = self._rule(agent)
        closed = replace(rule, skills={**rule.skills, ANY: []})
        return replace(self, agents={**self.agents, agent: closed})

    def _rule(self, agent: str) -> Rule:
        return self.agents.get(agent) or self.agents.get(ANY) or _CLOSED

    def _callers(self, agent: str) -> list[str]:
        return _first(self._rule(agent).callers, self.agents.get(ANY, _OPEN).callers)

    def _delegates(self, agent: str, callee: str) -> bool:
        allowed = _first(self._rule(agent).delegates, self.agents.get(ANY, _OPEN).delegates)
        return ANY in allowed or callee in allowed

    def _lists(self, agent: str, skill: str) -> Iterable[list[str]]:
        yield self._callers(agent)
        if skill and (skills := self._rule(agent).skills):
            yield skills.get(skill, skills.get(ANY, []))

    def _admits(self, patterns: list[str], caller: Caller) -> bool:
        through = caller.subject if caller.is_agent else ""
        parts = (pattern.partition(_VIA) for pattern in patterns)
        allowed = [who for who, _, via in parts if via in ("", through)]
        if ANY in allowed:
            return True
        if not caller.on_behalf_of:
            return any(matches(who, caller.name) for who in allowed)
        # An agent works only for someone who may call it.
        served = [pattern.partition(_VIA)[0] for pattern in self._callers(caller.subject)]
        if caller.on_behalf_of == ANY:  # A look-up: the agent has yet to say for whom.
            served.append(caller.name)
            return any(matches(a, b) or matches(b, a) for a in allowed for b in served)
        return all(any(matches(who, caller.user) for who in each) for each in (allowed, served))


_OPEN = Rule()
_CLOSED = Rule([], [])


def _first(own: list[str] | None, shared: list[str] | None) -> list[str]:
    return own if own is not None else shared if shared is not None else [ANY]


def matches(pattern: str, name: str) -> bool:
    """But for a lone `*`, a pattern stays with one issuer, whatever another calls its users."""
    if pattern == ANY:
        return True
    literal = pattern.replace("[", "[[]").replace("?", "[?]")
    return _issuer(pattern) == _issuer(name) and fnmatchcase(name, literal)


def _issuer(name: str) -> str:
    prefix, colon, _ = name.partition(":")
    return prefix if colon else ""


def read_policy(table: Any, issuers: Collection[str], agents: Collection[str]) -> Policy:
    """Check moot.toml's [policy], and put each group's members in its place in the rules."""
    # Each level is read by itself, so that a mistake names its table and that table's keys.
    top = read_table(table, _Written, "moot.toml: policy")
    written = Policy(
        top.operators,
        {name: _read(each, list[str], f"groups.{name}") for name, each in top.groups.items()},
        {name: _read(each, Rule, f"agents.{name}") for name, each in top.agents.items()},
    )
    reader = _Reader(written, issuers, agents)
    operators = reader.callers(written.operators, "operators")
    if any(not each.strip(ANY) or _issuer(each) == "agent" or _VIA in each for each in operators):
        raise _Mistake("operators", "neither everyone nor an agent can be an operator")
    for name, members in written.groups.items():
        if any(_issuer(member) == "group" for member in members):
            raise _Mistake(f"groups.{name}", "a group cannot hold another group")
        reader.callers(members, f"groups.{name}")
    rules = {name: reader.rule(name, rule) for name, rule in written.agents.items()}
    return Policy(operators, written.groups, rules)


class _Written(Struct, forbid_unknown_fields=True):
    operators: list[str] = []
    groups: dict[str, Any] = {}
    agents: dict[str, Any] = field(default_factory=lambda: {ANY: {}})


def _read(value: Any, kind: type[T], where: str) -> T:
    return read_table(value, kind, f"moot.toml: policy.{where}")


class _Reader:
    def __init__(self, written: Policy, issuers: Collection[str], agents: Collection[str]) -> None:
        self._written, self._agents = written, agents
        self._prefixes = {"", "agent", "cert", "group", *issuers}

    def rule(self, name: str, rule: Rule) -> Rule:
        where = f"agents.{name}"
        self._check_agent(name, "agents")
        if name.lower() == GATEWAY:
            raise _Mistake(where, 'the gateway has no table; the one for every agent is "*"')
        unruled = set(self._agents) - self._written.agents.keys()
        if name not in self._agents and _is_near(name, unruled):
            raise _Mistake("agents", unknown_name("agent", name, unruled))
        for callee in rule.delegates or ():
            self._check_agent(callee, f"{where}.delegates")
            self._check_spelling(callee, f"{where}.delegates")
        if name == ANY and rule.skills:
            raise _Mistake(where, "skills go in the table of the agent that has them")
        return Rule(
            None if rule.callers is None else self.callers(rule.callers, f"{where}.callers"),
            rule.delegates,
            {id: self.callers(each, f"{where}.skills.{id}") for id, each in rule.skills.items()},
            rule.listed,
        )

    def callers(self, patterns: Sequence[str], where: str) -> list[str]:
        found = []
        for pattern in patterns:
            who, via, agent = pattern.partition(_VIA)
            if (via and not NAME.fullmatch(agent)) or who.endswith(_VIA.rstrip()):
                raise _Mistake(where, f"{pattern!r} must end with one agent's name")
            if not who.isprintable() or who != who.strip() or who[-1:] in ("", ":"):
                raise _Mistake(where, f"{pattern!r} names nobody")
            if _issuer(who) not in self._prefixes:
                raise _Mistake(where, unknown_name("prefix", _issuer(who), self._prefixes - {""}))
            # An outside issuer's or a certificate's names may hold commas.
            if "," in who and _issuer(who) in ("", "agent"):
                raise _Mistake(where, f"{pattern!r} holds a comma; quote each name by itself")
            if who.startswith("!"):
                raise _Mistake(where, f"{pattern!r} shuts nobody out; name only those who may")
            if who in self._written.groups and who not in self._written.groups[who]:
                raise _Mistake(where, f"{who!r} is a group's name; write 'group:{who}'")
            self._check_spelling(agent, where)
            if _issuer(who) == "agent":
                self._check_spelling(who.removeprefix("agent:"), where)
            members = self._members(who, where)
            if via and any(_VIA in member for member in members):
                raise _Mistake(where, f"{who!r} has a member with a `via` of its own")
            found += [member + via + agent for member in members]
        return found

    def _members(self, who: str, where: str) -> list[str]:
        if _issuer(who) != "group":
            return [who]
        group = who.removeprefix("group:")
        if group not in self._written.groups:
            raise _Mistake(where, unknown_name("group", group, self._written.groups))
        return self._written.groups[group]

    def _check_agent(self, name: str, where: str) -> None:
        if name != ANY and not NAME.fullmatch(name):
            raise _Mistake(where, f'{name!r} is neither an agent\'s name nor "*"')

    def _check_spelling(self, name: str, where: str) -> None:
        known = {*self._agents, *self._written.agents}
        # One of a numbered series may well join from elsewhere.
        others = [each for each in known if _DIGITS.sub("", each) != _DIGITS.sub("", name)]
        if NAME.fullmatch(name) and name not in known and _is_near(name, others):
            advice = f"(if it joins from elsewhere, add [policy.agents.{name}])"
            raise _Mistake(where, f"{unknown_name('agent', name, others)} {advice}")


def _is_near(name: str, names: Iterable[str]) -> bool:
    """Agents may join that the file does not list, so only a near miss can be told."""
    return bool(difflib.get_close_matches(name.lower(), map(str.lower, names), cutoff=0.75))


class _Mistake(UsageError):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"moot.toml: policy.{where}: {problem}")
        self.problem = problem
