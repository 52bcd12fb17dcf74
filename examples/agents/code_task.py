"""Prints rows for the sandbox environment: each is a function with a bug, and a test that passes once it is mended."""

import json
import random

FUNCTIONS = [
    ("gives x plus {n}", "x - {n}", lambda x, n: x + n),
    ("gives x times {n}", "x + {n}", lambda x, n: x * n),
    ("gives the remainder of x divided by {n}", "x // {n}", lambda x, n: x % n),
    ("gives the larger of x and {n}", "min(x, {n})", max),
]

if __name__ == "__main__":
    chance = random.Random(0)
    for n in range(2, 52):
        for meaning, wrong, right in FUNCTIONS:
            cases = {x: right(x, n) for x in chance.sample(range(200), 8)}
            row = {
                "prompt": f"f in f.py should be a function that {meaning.format(n=n)}, but it has a bug. Mend it.",
                "files": {"f.py": f"def f(x):\n    return {wrong.format(n=n)}\n"},
                # It compares what is printed, so that code which only exits early does not pass.
                "test": f"test \"$(python3 -c 'from f import f; print(*map(f, {[*cases]}))')\" = "
                f"'{' '.join(map(str, cases.values()))}'",
            }
            print(json.dumps(row))
