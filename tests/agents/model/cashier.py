"""The agent whose waiting tasks the first release left in waiting.json. Neither is ever changed."""

from moot_agents import ModelAgent

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def cashier(model_url, office_url):
    return ModelAgent(
        "cashier",
        "Pays bills.",
        model={
            "name": "stand-in",
            "url": model_url,
            "parameters": {"temperature": 0.5, "tool_choice": "auto"},
            "context_tokens": 4000,
        },
        skills={"chat": {}, "count": {"output": COUNT}},
        mcp={"office": {"url": office_url, "tools": ["add", "pay"]}},
        approve=["pay"],
    )
