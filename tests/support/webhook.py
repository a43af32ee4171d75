"""A webhook receiver on loopback."""

from contextlib import asynccontextmanager

from aiohttp import web


class Receiver:
    def __init__(self):
        self.url = ""
        self.status = 200  # what to answer
        self.attempts = 0
        self.received = []  # (headers, body) of each delivery that was accepted

    async def handle(self, request):
        self.attempts += 1
        status, body = self.status, await request.json()
        if status == 200:
            self.received.append((request.headers, body))
        return web.Response(status=status, headers={"location": "/elsewhere"})

    @property
    def bodies(self):
        return [body for _, body in self.received]

    def has_state(self, state):
        return any(
            body.get("statusUpdate", {}).get("status", {}).get("state") == state
            for body in self.bodies
        )


@asynccontextmanager
async def receiver():
    hook = Receiver()
    app = web.Application()
    app.router.add_post("/{path:.*}", hook.handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    hook.url = f"http://127.0.0.1:{runner.addresses[0][1]}/hook"
    try:
        yield hook
    finally:
        await runner.cleanup()
