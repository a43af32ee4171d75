"""The part of grants in `moot erase` and `moot export`."""

from moot.server.admin.user_data import Holding, Items, UserReply
from moot_gateway.grants.grants import Grants


class UserGrants(Holding):
    """An export names each grant, and has no token. An erasure revokes it at its issuer too."""

    def __init__(self, grants: Grants) -> None:
        self._grants = grants

    async def survey(self, user: str) -> UserReply:
        return UserReply({"grants": len(await self._grants.listed(user))})

    async def export(self, user: str, after: str) -> Items:
        for grant in await self._grants.listed(user):
            if grant.id > after:
                yield grant.id, {"kind": "grant", "value": grant}

    async def erase(self, user: str) -> int:
        await self._grants.erase(user)
        return 0
