"""Print arithmetic questions with their answers, as JSONL."""

import json
from itertools import product

for a, b in product(range(2, 20), range(2, 10)):
    for question, answer in (
        (f"What is {a} plus {b}?", a + b),
        (f"What is {a + b} minus {b}?", a),
        (f"What is {a} times {b}?", a * b),
    ):
        print(json.dumps({"prompt": question, "label": answer}))
