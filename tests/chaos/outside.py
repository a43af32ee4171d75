"""Those whom the tasks wait for: a manager, a bank and an operator. Each works until cancelled."""

import asyncio
import time

from moot.client.transports.pool import HTTP_ERRORS

_PATIENCE = 120
_BUSY = (429, 502, 503, 504)


async def insist(http, method, url, headers, **options):
    """Repeat a request until the mesh is there to answer it."""
    give_up = time.monotonic() + _PATIENCE
    while True:
        try:
            response = await http.request(method, url, headers=headers, **options)
            if response.status_code not in _BUSY or time.monotonic() > give_up:
                assert response.is_success, f"{method} {url}: {response.text}"
                return response
        except HTTP_ERRORS:
            if time.monotonic() > give_up:
                raise
        await asyncio.sleep(0.3)


async def manager(mesh):
    async def approve(question):
        answer = {"text": f"ok {question['question']}", "messageId": question["id"]}
        await insist(mesh.http, "POST", f"{inbox}/{question['id']}", headers, json=answer)

    inbox, headers = f"{mesh.url}/inbox", mesh.headers_of("manager")
    while True:
        listed = await insist(mesh.http, "GET", inbox, headers)
        await asyncio.gather(*map(approve, listed.json()["questions"]), asyncio.sleep(0.5))


async def bank(mesh):
    async def pay(order):
        await asyncio.sleep(order["job"] % 3)  # Some come before their task waits, and some after.
        await insist(mesh.http, "POST", order["url"], {}, json={"receipt": f"paid {order['job']}"})

    seen = set()
    async with asyncio.TaskGroup() as payments:
        while True:
            await asyncio.sleep(0.1)
            while mesh.bank.received:
                _, order = mesh.bank.received.pop()
                if order["url"] not in seen:  # A step that was cut off orders again.
                    seen.add(order["url"])
                    payments.create_task(pay(order))


async def operator(mesh):
    """Move the tasks that a deploy left with no replica of their version."""
    while True:
        await asyncio.sleep(1)
        if mesh.version > 1 and not mesh.is_deploying:
            url = f"{mesh.url}/admin/tasks/resume"
            await insist(mesh.http, "POST", url, mesh.operator, json={"status": "stranded"})
