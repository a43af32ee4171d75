"""Talks to an agent as Google ADK's RemoteA2aAgent, with no model.

Arguments: CARD_URL TOKEN `streaming` or `plain`, and texts. It prints what each text got.
"""

import asyncio
import json
import sys

import httpx
from a2a.client import ClientConfig, ClientFactory
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.runners import InMemoryRunner
from google.genai import types

url, token, mode, *texts = sys.argv[1:]


async def main():
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, timeout=60) as http:
        plain = ClientFactory(ClientConfig(streaming=False, httpx_client=http))
        options = {"a2a_client_factory": plain} if mode == "plain" else {"httpx_client": http}
        runner = InMemoryRunner(RemoteA2aAgent("remote", url, **options), app_name="test")
        session = await runner.session_service.create_session(app_name="test", user_id="reader")
        turns = []
        for text in texts:
            message = types.Content(role="user", parts=[types.Part(text=text)])
            run = runner.run_async(user_id="reader", session_id=session.id, new_message=message)
            events = [event async for event in run]
            parts = [part for event in events if event.content for part in event.content.parts]
            turns.append(
                {
                    "errors": [event.error_message for event in events if event.error_message],
                    "text": "".join(part.text or "" for part in parts if not part.thought),
                    "partial": any(event.partial for event in events),
                }
            )
        print(json.dumps(turns))


asyncio.run(main())
