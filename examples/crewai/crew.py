"""A researcher and a writer, speaking Moot's JSON Lines."""

import json
import os
import sys

from crewai import LLM, Agent, Crew, Process, Task

# CrewAI prints as it works. Only our own lines may reach Moot.
lines, sys.stdout = sys.stdout, sys.stderr


def say(**line):
    print(json.dumps(line), file=lines)


def member(role, goal):
    llm = LLM(
        model=os.environ["MODEL"],
        provider="openai",
        base_url=os.environ["OPENAI_BASE_URL"],
    )
    return Agent(role=role, goal=goal, backstory=f"A careful {role}.", llm=llm)


request = json.load(sys.stdin)
topic = [request, *request["answers"]][-1]["text"].strip()
if not topic:
    say(ask="What should we write about?")
    sys.exit()

researcher = member("researcher", "Find the facts that matter")
writer = member("writer", "Write clearly")
crew = Crew(
    agents=[researcher, writer],
    tasks=[
        Task(description="List facts about: {topic}", expected_output="Facts", agent=researcher),
        Task(description="Write the facts up", expected_output="One paragraph", agent=writer),
    ],
    process=Process.sequential,
    task_callback=lambda done: say(status=f"The {done.agent} has finished"),
    tracing=False,
)
result = crew.kickoff(inputs={"topic": topic})
say(text=result.raw, tokens=result.token_usage.total_tokens)
