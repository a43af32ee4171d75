"""Stands in for a gateway's registry."""

from typing import Any

from msgspec.structs import replace

from moot.match.index import Index
from moot.mesh.registry_client import Found, Listing, RegistryClient
from moot.protocol.extensions import TOPIC_TAG
from moot.runtime.worker import Worker


class Registry(RegistryClient):
    """Answers look-ups as a gateway would."""

    def __init__(self) -> None:
        self.url = ""
        self.listings: dict[str, Listing] = {}
        self.workers: dict[str, Worker] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker.runtime.name] = worker

    async def request(self, method: str, path: str, kind: Any, body: Any = None) -> Any:
        if path.startswith("/registry/wake/"):
            agent, task_id = path.split("/")[-2:]
            return await self.workers[agent].wake(task_id)
        assert path == "/registry/audience"
        tag, tagged = body["tag"], {}
        for name, listing in self.listings.items():
            is_topic = tag.startswith(TOPIC_TAG)  # An unlisted skill subscribes too.
            card = self.workers[name].runtime.agent.extended_card if is_topic else listing.card
            tagged[name] = [skill.id for skill in card.skills if tag in skill.tags]
        return {name: skills for name, skills in tagged.items() if skills}

    async def find(
        self, text: str = "", *, name: str = "", skill: str = "", tag: str = "", limit: int = 10
    ) -> Found:
        def allowed(agent: str, skill_id: str) -> bool:
            return name in ("", agent) and any(
                each.id == skill_id and skill in ("", each.id) and tag in ("", *each.tags)
                for each in self.listings[agent].card.skills
            )

        if not text:
            found = [
                listing
                for agent, listing in sorted(self.listings.items())
                if any(allowed(agent, each.id) for each in listing.card.skills)
            ]
            return Found(found[:limit], "lexical")
        index = Index()
        for agent, listing in self.listings.items():
            index.put(agent, listing.card)
        ranked = [
            replace(
                self.listings[hit.agent], skill=hit.skill, score=hit.score, confident=hit.confident
            )
            for hit in index.search(text, limit=limit, allow=allowed)
        ]
        return Found(ranked, index.method)
