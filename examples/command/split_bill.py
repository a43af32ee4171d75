"""Splits a bill, in JSON Lines. It needs nothing from Moot, and could be in any language."""

import json
import re
import sys
from decimal import Decimal


def say(**line):
    print(json.dumps(line))


request = json.load(sys.stdin)

if not request["answers"]:
    amounts = re.findall(r"\d(?:[\d.,]*\d)?", request["text"])
    if len(amounts) == 1 and re.fullmatch(r"\d+(\.\d\d?)?", amounts[0]):
        say(ask="Between how many people?", state={"cents": int(Decimal(amounts[0]) * 100)})
    else:
        say(reject="Give me one amount, such as 84.50")
    sys.exit()

answer = request["answers"][-1]["text"].strip()
if not answer.isdecimal() or int(answer) < 1:
    say(ask="How many people, in digits?", state=request["state"])
    sys.exit()

say(status="Dividing")
each, left = divmod(request["state"]["cents"], int(answer))
say(text=f"{each / 100:.2f} each, with {left / 100:.2f} left over")
say(data={"each": each, "left": left}, name="cents")
