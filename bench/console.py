"""How long the console's pages take in Chromium, with many agents and many tasks.

    python bench/console.py [--agents 1000] [--tasks 100000]

A gateway process is given a store of made-up agents and finished tasks. Each figure is the median
time from a change of page, a key or a click until the new content is in the page.
"""

import argparse
import asyncio
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

from playwright.sync_api import sync_playwright
from registry import JOBS, fill

from moot.protocol.types import TaskState, new_id
from moot.settings import GATEWAY, Settings
from moot.store.connect import connect
from moot.store.forwarded import Forwarded, ForwardedTasks, Route
from moot.trust.callers import Caller
from moot_cli.access import Access
from moot_cli.sign_in import sign_in_link
from moot_cli.state import listening

ROUNDS = 7
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
# Name: the page to start from, what is done there, and what shows that it is done.
CASES = {
    "Agents: open": ("#/none", "location.hash = '#/agents'", ".agent"),
    "Agents: search": ("#/agents", "enter('input', 'translate my invoices')", ".agent .meter"),
    "Tasks: open": ("#/none", "location.hash = '#/tasks'", "tbody tr"),
    "Tasks: next page": ("#/tasks", "find('[title^=Next]').click()", "[title^=Prev]:enabled"),
    "Tasks: by state": ("#/none", "location.hash = '#/tasks?state=failed'", "tbody tr"),
    "Tasks: by agent": ("#/none", "location.hash = '#/tasks?agent=agent-7'", "tbody tr"),
    "Map: open": ("#/none", "location.hash = '#/map'", ".graph"),
}
TIMED = """async () => {
    const find = (selector) => document.querySelector(selector);
    const enter = (selector, value) =>
        Object.assign(find(selector), { value }).dispatchEvent(new Event("input"));
    const began = performance.now();
    %s;
    while (!find("%s")) await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""


async def fill_tasks(state, agents, count):
    chooser, now = random.Random(0), int(time.time() * 1e6)

    def made_up(number):
        owner = Caller("moot", f"caller-{chooser.randrange(20)}").owner
        ended = TaskState.FAILED if chooser.random() < 0.02 else TaskState.COMPLETED
        agent, route = f"agent-{chooser.randrange(agents)}", Route(title=f"Request {number}")
        return Forwarded(new_id(), agent, owner, new_id(), ended, now - number * 10_000, route)

    async with aclosing(await connect(Settings(state=state).store_url(GATEWAY))) as database:
        for first in range(0, count, 5000):
            numbers = range(first, min(first + 5000, count))
            await asyncio.gather(*(ForwardedTasks(database).put(made_up(n)) for n in numbers))


def measure(link):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page()
        page.goto(link)
        page.wait_for_selector(".agent")
        for name, (start, action, shown) in CASES.items():
            times = []
            for _ in range(ROUNDS):
                for place in "#/none", start:
                    page.evaluate("place => { location.hash = place }", place)
                    page.wait_for_selector(".empty" if place == "#/none" else ".pager")
                times.append(page.evaluate(TIMED % (action, shown)))
            print(f"{name:18} {statistics.median(times):5.0f} ms", flush=True)


def run(state, agents, tasks):
    asyncio.run(fill(state, random.Random(0).sample(JOBS, agents)))
    asyncio.run(fill_tasks(state, agents, tasks))
    command = [sys.executable, "-m", "moot_cli", "gateway", "--auth", "--port", "0"]
    env = {"MOOT_STATE": state, "MOOT_SEARCH_MODEL": "none", "MOOT_REGISTRATION_LEASE": "3600"}
    with subprocess.Popen(command, env=os.environ | env) as gateway:
        try:
            while GATEWAY not in listening(Path(state)):
                if gateway.poll() is not None:
                    sys.exit("the gateway did not start")
                time.sleep(0.1)
            measure(asyncio.run(sign_in_link(Access(Path(state)))))
        finally:
            gateway.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=100_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(folder, given.agents, given.tasks)
