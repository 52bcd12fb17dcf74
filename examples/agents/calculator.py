"""A calculator for the model, and a reward for its answer. Run as a script, it prints the problems as JSONL."""

import json
import operator
import random
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDINGS = {"+": "What is {} plus {}?", "-": "What is {} minus {}?", "*": "What is {} times {}?"}


def calculate(expression: str) -> int:
    """Does one sum.

    Args:
        expression: Such as 2 * 3.
    """
    if not (found := re.fullmatch(r"\s*(\d{1,18})\s*([-+*])\s*(\d{1,18})\s*", expression)):
        raise ValueError("give two whole numbers, with +, - or * between them")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))


def score(response: str, label: int) -> float:
    return float(re.findall(r"-?\d+", response.replace(",", ""))[-1:] == [str(label)])


def shown(sign: str, a: int, b: int) -> list[dict]:
    """A solved problem, without which so small a model would never try the tool."""
    call = {"name": "calculate", "arguments": {"expression": f"{a} {sign} {b}"}}
    return [
        {"role": "user", "content": WORDINGS[sign].format(a, b)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(OPERATIONS[sign](a, b))},
        {"role": "assistant", "content": f"It is {OPERATIONS[sign](a, b)}."},
    ]


if __name__ == "__main__":
    chance = random.Random(0)
    for _ in range(400):
        sign, a, b = chance.choice("+-*"), chance.randrange(500, 1000), chance.randrange(100, 500)
        question = {"role": "user", "content": WORDINGS[sign].format(a, b)}
        print(json.dumps({"prompt": [*shown("*", 12, 34), question], "label": OPERATIONS[sign](a, b)}))
