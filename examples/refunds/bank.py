"""A toy bank that keeps its books in memory. It confirms each payment later, by a callback."""

import asyncio
from contextlib import suppress

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route


class Bank:
    def __init__(self, delay: float = 3) -> None:
        self.delay = delay  # seconds before each attempt at a callback
        self.holds: dict[str, dict] = {}
        self.payments: list[dict] = []
        self._answers: dict[str, dict] = {}  # by idempotency key
        self._confirming: set[asyncio.Task] = set()
        paths = "/holds", "/holds/{hold}/{action}"
        self.app = Starlette(routes=[Route(path, self.serve, methods=["POST"]) for path in paths])

    async def serve(self, request: Request) -> JSONResponse:
        body, key = await request.json(), request.headers["idempotency-key"]
        if key not in self._answers:
            self._answers[key] = self.act(body, **request.path_params)
        return JSONResponse(self._answers[key])

    def act(self, body: dict, hold: str = "", action: str = "reserve") -> dict:
        if action == "reserve":
            hold = f"hold-{len(self._answers) + 1}"
            self.holds[hold] = body
        elif action == "pay":
            self.payments.append(self.holds.pop(hold))
            receipt = f"receipt-{len(self.payments)}"
            self._confirming.add(asyncio.create_task(self.confirm(body["callback"], receipt)))
        else:
            self.holds.pop(hold, None)  # What has been paid stays paid.
        print(action, hold, flush=True)
        return {"hold": hold}

    async def confirm(self, url: str, receipt: str) -> None:
        """Post until the answer is final, as real senders of webhooks do."""
        async with httpx.AsyncClient() as http:
            while True:
                await asyncio.sleep(self.delay)
                with suppress(httpx.TransportError):
                    status = (await http.post(url, json={"receipt": receipt})).status_code
                    if status < 500 and status != 429:
                        return


if __name__ == "__main__":
    uvicorn.run(Bank().app, port=8790, log_level="warning")
