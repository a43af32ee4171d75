"""Changes JSON as JSON. Nearly every change of bytes would only test the JSON decoder."""

import json
import random
import re
from functools import cache
from pathlib import Path

import moot.protocol

ODD = [None, True, False, 0, -1, 2, 2**31, 2**53 + 1, 10**400, 1.0, 1.5, 1e300, [], {}, [None]]
ODD += ["", " ", "\0", "é", "\n", "/", "0", "NaN", "YQ==", "WVE9PQ==", "tasks/a", "\u0663", "²"]
ODD += ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59.9999999Z", "1969-12-31T23:59:59.5Z"]
ODD += ["http://", "://", "[", "]", ":99999", "a:1", "u:p@", "[::]", "?", "#", "..", "grpc://a"]


@cache
def words():
    """Return the short texts in the parsers' source, among which are all keys that they know."""
    sources = sorted(Path(moot.protocol.__file__).parent.rglob("*.py"))
    text = "".join(each.read_text() for each in sources)
    return sorted({a or b for a, b in re.findall(r'"([\w$./:+-]{1,40})"|(\w+)="', text)})


def places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


def mutated(value, chance):
    root = [value]
    for _ in range(chance.randint(1, 5)):
        found = list(places(root))
        holder, key = chance.choice(found)
        old, word = holder[key], chance.choice(words())
        other, name = chance.choice(found)
        if chance.random() < 0.3:  # A key that is in use has a meaning at other places too.
            word = str(chance.choice(found)[1])
        new = json.loads(json.dumps(chance.choice([word, chance.choice(ODD), other[name]])))
        match chance.randrange(7):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[chance.choice([word, word, str(name)])] = holder.pop(key)
            case 2 | 3 if isinstance(holder, dict):
                holder[chance.choice([word, word, str(name), ""])] = new
            case 4:
                holder[key] = chance.choice([[old], [old, new], {word: old}])
            case 5 if isinstance(old, str):
                cut = chance.randint(0, len(old))
                holder[key] = old[:cut] + str(chance.choice([word, *ODD])) + old[cut:]
            case _:
                holder[key] = new
    return root[0]


def mutate_json(data, seed, header=0):
    """Return a change of the JSON after `header` bytes, or None to have the bytes changed."""
    chance = random.Random(seed)
    if chance.random() < 0.1:
        return None
    try:
        value = json.loads(data[header:])
        return data[:header] + json.dumps(mutated(value, chance), separators=",:").encode()
    except (ValueError, RecursionError):
        return None
