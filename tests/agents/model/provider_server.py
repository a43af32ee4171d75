"""The stand-in endpoint, speaking OpenAI's Responses API, Anthropic's and Gemini's too.

Each model reasons before a tool call and, like the real one, wants that reasoning's signature back.
"""

import json
import re
from dataclasses import replace

from aiohttp import web

from tests.support.model_server import ModelServer, Refuses, schema_fault

SIGNATURE = "c2lnbmVk"


class ProviderServer(ModelServer):
    has_responses = True

    def route(self, router):
        super().route(router)
        router.add_post("/v1/responses", self._native(_responses, "input"))
        router.add_post("/v1/messages", self._native(_anthropic, "messages"))
        router.add_post("/v1beta/models/{call}", self._native(_gemini, "contents"))

    def _native(self, render, history):
        async def answer(request):
            body = await request.json()
            if render is _responses and not self.has_responses:
                raise web.HTTPNotFound
            self.requests.append(body)
            self.headers.append(request.headers)
            self.paths.append(request.path)
            reply = _fault(body, json.dumps(body[history])) or await self.scripted(body)
            if isinstance(reply, Refuses):
                error = {"message": reply.message, "code": reply.code or reply.status}
                return web.json_response(
                    {"error": error}, status=reply.status, headers=reply.headers
                )
            whole, events = render(reply)
            if not (body.get("stream") or "streamGenerateContent" in request.path):
                return web.json_response(whole)
            events = events if reply.cut is None else events[: -reply.cut]
            text = "".join(
                (f"event: {event['type']}\n" if "type" in event else "")
                + f"data: {json.dumps(event)}\n\n"
                for event in events
            )
            return web.Response(text=text, content_type="text/event-stream")

        return answer


class OllamaServer(ModelServer):
    """Behaves as Ollama 0.24.0 does with a model whose template has no tools."""

    window = 512
    loaded = None  # the name under which the weights were loaded
    is_hidden = False  # whether a proxy passes on only /v1
    details = {"family": "llama", "parameter_size": "135M", "quantization_level": "F16"}

    def route(self, router):
        super().route(router)
        router.add_route("*", "/api/{call}", self._manage)
        self.fields = {"system_fingerprint": "fp_ollama"}

    async def _manage(self, request):
        if self.is_hidden:
            raise web.HTTPNotFound
        if request.path == "/api/generate":
            self._load(await request.json())
        if request.path != "/api/ps":
            return web.json_response({"details": self.details})
        ours = {"name": self.loaded, "context_length": self.window, "details": self.details}
        other = {"name": "embedder:latest", "context_length": 8, "details": {"family": "bert"}}
        return web.json_response({"models": [other, ours] if self.loaded else [other]})

    def _load(self, body):
        self.loaded = self.loaded or f"{body['model']}:latest"

    async def scripted(self, body):
        if body.get("tools"):
            return Refuses(400, f"{body['model']}:latest does not support tools")
        self._load(body)
        # Each digit or sign is a token. Old messages are dropped first, and then the start is cut.
        system, *sizes = [len(re.findall(r"[a-z]+|\S", m["content"])) for m in body["messages"]]
        while len(sizes) > 1 and system + sum(sizes) > self.window:
            del sizes[0]
        read = min(system + sum(sizes), self.window)
        return replace(await super().scripted(body), tokens=read + 1)


def _fault(body, history):
    tools = body.get("tools", ())
    if problem := schema_fault(t.get("parameters") or t.get("input_schema") or {} for t in tools):
        return Refuses(400, problem)
    called = any(f'"{word}"' in history for word in ("function_call", "tool_use", "functionCall"))
    if called and SIGNATURE not in history:
        return Refuses(400, "a tool call came back without its reasoning")
    return None


def _responses(reply):
    output, events = [], []
    if reply.calls:
        output += [{"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": SIGNATURE}]
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output += [{"type": "message", "id": "msg", "role": "assistant", "content": content}]
    for n, (name, given) in enumerate(reply.calls):
        call = {"id": f"fc_{n}", "call_id": f"call_{n}", "arguments": json.dumps(given)}
        output.append({"type": "function_call", "name": name, **call})
    for index, item in enumerate(output):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
        events.append({"type": "response.output_item.added", "item": item | empty, **place})
        if item["type"] == "message":
            delta = {"content_index": 0, "delta": reply.text}
            events.append({"type": "response.output_text.delta", **delta, **place})
        if item["type"] == "function_call":
            delta = {"delta": item["arguments"]}
            events.append({"type": "response.function_call_arguments.delta", **delta, **place})
        events.append({"type": "response.output_item.done", "item": item, **place})
    begun = {"id": "resp", "object": "response", "created_at": 1, "model": "stand-in", "output": []}
    usage = {"input_tokens": reply.tokens - 1, "output_tokens": 1, "total_tokens": reply.tokens}
    whole = begun | {"status": "completed", "output": output, "usage": usage}
    if reply.finish not in ("stop", "tool_calls"):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reply.finish}}
    first = {"type": "response.created", "response": begun | {"status": "in_progress"}}
    events = [first, *events, {"type": f"response.{whole['status']}", "response": whole}]
    return whole, [event | {"sequence_number": n} for n, event in enumerate(events)]


def _anthropic(reply):
    blocks = []  # each as its empty start, its deltas and its whole
    if reply.calls:
        deltas = [
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": SIGNATURE},
        ]
        start = {"type": "thinking", "thinking": "", "signature": ""}
        blocks.append((start, deltas, {"thinking": "Hm.", "signature": SIGNATURE}))
    if reply.text:
        deltas = [{"type": "text_delta", "text": reply.text}]
        blocks.append(({"type": "text", "text": ""}, deltas, {"text": reply.text}))
    for n, (name, given) in enumerate(reply.calls):
        start = {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(given)}]
        blocks.append((start, deltas, {"input": given}))
    usage = {"input_tokens": reply.tokens - 1, "output_tokens": 1}
    begun = {"id": "msg", "type": "message", "role": "assistant", "model": "stand-in"}
    begun |= {"content": [], "usage": usage}
    events = [{"type": "message_start", "message": begun}]
    for index, (start, deltas, _) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    words = {"stop": "end_turn", "tool_calls": "tool_use"}
    ending = {"stop_reason": words.get(reply.finish, reply.finish)}
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 1}})
    whole = begun | ending | {"content": [start | rest for start, _, rest in blocks]}
    return whole, [*events, {"type": "message_stop"}]


def _gemini(reply):
    parts = [{"text": reply.text}] if reply.text else []
    for n, (name, given) in enumerate(reply.calls):
        signed = {} if n else {"thoughtSignature": SIGNATURE}
        parts.append({"functionCall": {"name": name, "args": given}, **signed})
    finish = "STOP" if reply.finish in ("stop", "tool_calls") else reply.finish
    usage = {"promptTokenCount": reply.tokens - 1, "candidatesTokenCount": 1}
    usage["totalTokenCount"] = reply.tokens

    def response(parts, **ending):
        candidate = {"content": {"role": "model", "parts": parts}, **ending}
        return {"candidates": [candidate], "modelVersion": "stand-in", "usageMetadata": usage}

    last = response([{"text": ""}], finishReason=finish)
    return response(parts, finishReason=finish), [response(parts), last]
