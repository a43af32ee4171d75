import pytest

from tests.trust.mesh import Mesh, provider

POLICY = """
[policy]
operators = ["corp:chief"]
groups.finance = ["clerk", "corp:*@finance.example"]
[policy.agents.front]
skills = { pay = ["clerk"], "*" = ["*"] }
[policy.agents.payroll]
callers = ["group:finance", "agent:front", "guest via front"]
delegates = []
"""


@pytest.fixture
async def mesh(tmp_path):
    async with Mesh(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
async def office(tmp_path_factory):
    """A closed mesh: `front` is for all, `payroll` is private, and the policy omits `unnamed`."""
    async with provider() as corp, Mesh(tmp_path_factory.mktemp("office")) as made:
        made.corp = corp
        await made.gateway(corp.table() + POLICY, auth=False, trust_refresh=1)
        await made.join("front", "payroll", "unnamed", trust_refresh=1)
        yield made
