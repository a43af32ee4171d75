"""A program for the tests: it runs the Python that it is sent."""

import json
import sys


def say(**line):
    print(json.dumps(line, ensure_ascii=False))


if sys.argv[1:] == ["jsonl"]:
    request = json.load(sys.stdin)
    exec(request["text"])
else:
    exec(sys.stdin.read())
