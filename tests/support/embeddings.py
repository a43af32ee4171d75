"""Serves OpenAI's embeddings API on loopback, with vectors made from a text's words."""

import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from moot.match.texts import words

SYNONYMS = {"regen": "rain", "wetter": "weather", "zug": "train"}


class Endpoint(ThreadingHTTPServer):
    size, seed, status, longest, body = 256, 0, 200, 10_000, None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = f"{self.url}#tiny"
        self.requests = []

    def vector(self, text):
        seeds = [zlib.crc32(SYNONYMS.get(word, word).encode()) for word in words(text) or [""]]
        return sum(np.random.default_rng([n, self.seed]).normal(size=self.size) for n in seeds)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Authorization"], asked))
        texts = asked["input"]
        data = [{"index": n, "embedding": server.vector(t).tolist()} for n, t in enumerate(texts)]
        body = server.body or json.dumps({"data": data[::-1]}).encode()
        self.send_response(
            server.status if all(0 < len(t) <= server.longest for t in texts) else 400
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_embeddings():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
