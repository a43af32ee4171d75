"""A writer, a critic and an editor, speaking Moot's JSON Lines."""

import asyncio
import json
import os
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent, TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient

ROLES = {
    "writer": "Write a first draft.",
    "critic": "Say what is wrong with the draft.",
    "editor": "Write the final version, and nothing else.",
}
# AutoGen must be told about a model that it does not know by name.
ABILITIES = dict.fromkeys(("vision", "function_calling", "json_output", "structured_output"), False)


def say(**line):
    print(json.dumps(line))


async def main(request):
    model = OpenAIChatCompletionClient(
        model=os.environ["MODEL"],
        model_info={"family": "unknown", **ABILITIES},
        stream_options={"include_usage": True},
    )
    members = [
        AssistantAgent(name, model, system_message=job, model_client_stream=True)
        for name, job in ROLES.items()
    ]
    team = RoundRobinGroupChat(members, max_turns=len(members))
    async for event in team.run_stream(task=request["text"]):
        if isinstance(event, ModelClientStreamingChunkEvent) and event.source == "editor":
            say(text=event.content)
        elif isinstance(event, TextMessage) and (usage := event.models_usage):
            tokens = usage.prompt_tokens + usage.completion_tokens
            say(status=f"The {event.source} has finished", tokens=tokens)
    await model.close()


asyncio.run(main(json.load(sys.stdin)))
