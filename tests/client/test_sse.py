import random
import re
from contextlib import suppress
from itertools import pairwise

from moot.client.transports.sse import Sse, SseReader
from moot.protocol.errors import InvalidAgentResponse

BOM = b"\xef\xbb\xbf"
PIECES = [b"data", b"data:", b"data: ", b"id:", b"event:", b"retry:", b":", b" ", b"x", b"\0"]
PIECES += [b"\r", b"\n", b"\r\n", b"\n\n", BOM, b"\xff", b"\x0b\x0c\x1c", "\u2028\x85".encode()]


def read(chunks, limit=10_000):
    reader = SseReader(limit)
    return [event for chunk in chunks for event in reader.feed(chunk)]


def split(raw, chance):
    cuts = sorted(chance.choices(range(len(raw) + 1), k=chance.randrange(len(raw) + 1)))
    return [raw[start:end] for start, end in pairwise([0, *cuts, len(raw)])]


def expected_data(raw):
    """The standard's rules, applied to the whole text at once."""
    events, data = [], []
    for line in re.split(rb"\r\n|\r|\n", raw.removeprefix(BOM))[:-1]:
        if found := re.fullmatch(rb"data(?:: ?(.*))?", line):
            data.append(found[1] or b"")
        elif not line and data:
            events.append(b"\n".join(data))
            data = []
    return events


def test_every_legal_form_wherever_it_is_split():
    raw = BOM + b"data:a\r\ndata:  b\r\nid: 1\r\n\r\n: note\rretry: 5\revent:e\rdata\r\rdata: c\n\n"
    events = [Sse(b"", "1", b"a\n b"), Sse(b"e", "", b""), Sse(b"", "", b"c")]
    for cut in range(len(raw)):
        assert read([raw[:cut], raw[cut:], b"data: unfinished\n"]) == events


def test_fuzz():
    chance, total = random.Random(4), 0
    for _ in range(2000):
        raw = b"".join(chance.choices(PIECES, k=chance.randrange(60)))
        events = read(split(raw, chance))
        assert events == read([raw])
        assert [event.data for event in events] == expected_data(raw)
        with suppress(InvalidAgentResponse):
            assert all(len(event.data) <= 20 for event in read(split(raw, chance), limit=20))
        total += len(events)
    assert total > 500


def test_a_long_line_in_small_chunks():
    # Scanning the line again for each chunk would mean a terabyte of work.
    (event,) = read([b"data:", *[b"x" * 200] * 100_000, b"\n\n"], limit=30_000_000)
    assert len(event.data) == 20_000_000
