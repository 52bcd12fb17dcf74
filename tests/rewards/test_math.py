from concurrent.futures import ThreadPoolExecutor

import pytest

from relax_core import UserError
from relax_core.data.rows import read_rows

RIGHT = [
    ("The answer is 5, no, 3+4.\n#### 72", "72"),
    ("#### 72\n\nQuestion: what is 5 + 5?", "48 + 24 = 72\n#### 72"),
    ("#### Step 1\nAdding gives 72", 72),
    (r"\boxed{5}, or rather \boxed {72.}", 72.0),
    (r"\boxed{4} and then \boxed{5", "4"),
    (r"\boxed{1000}", "1,000"),
    (r"\boxed{10{,}000}", r"10,\!000"),
    (r"\boxed{\$18}", "$18.00"),
    (r"\boxed{18 dollars}", 18),
    (r"\boxed{18 \text{ apples}}", ["18"]),
    (r"\boxed{1250}", "€1,250"),
    ("It costs $5 and $7, so she pays **$1,200**.", 1200),
    (r"\boxed{0}", 0),
    (r"\boxed{10^{-5}}", 1e-05),
    (r"\boxed{0.3}", 0.1 + 0.2),
    (r"\boxed{0.5}", r"\frac{1}{2}"),
    (r"\boxed{\dfrac{2}{4}}", "1/2"),
    (r"\boxed{\sqrt{8}}", r"Squaring gives $\boxed{2\sqrt{2}}$."),
    (r"\boxed{1 + x^2}", "$x^2+1$"),
    (r"\boxed{\{2, 1\}}", r"\{1, 2\}"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{evelyn}", r"\text{Evelyn}"),
    ("So the answer is **New York**.", "New York"),
    ("2 + 3 = 5", 5),
    (r"\boxed{3 \times 10^5}", 300000),
    (r"\boxed{-\frac{8}{4}}", -2),
    (r"\boxed{50\%}", 0.5),
    (r"\boxed{1 + \sqrt{2}}", r"\sqrt{2} + 1"),
    (r"\boxed{C}", r"\text{(C)}"),
]

WRONG = [
    ("72 at first\n#### 73", "72"),
    (r"\boxed{72}, or rather \boxed{73}", "72"),
    (r"\boxed{72, 73}", "72"),
    (r"\boxed{-72}", "72"),
    (r"72 \boxed{}", "72"),
    ("", "72"),
    ("4 - 2 is a classic sum", 2),
    (r"\boxed{8 \times 9}", 72),
    (r"So $x = (4 + 4) \cdot 9$", 72),
    (r"\boxed{0.0000001}", "0.0000002"),
    (r"\boxed{100000000000000001}", 100000000000000000),
    (r"\boxed{1e999}", "72"),
    (r"\boxed{0.33}", r"\frac{1}{3}"),
    (r"\boxed{listen}", "silent"),
    ("It is not even", r"\text{even}"),
]


@pytest.mark.parametrize(("text", "label", "expected"), [(*c, 1) for c in RIGHT] + [(*c, 0) for c in WRONG])
def test_answers(score, row, text, label, expected):
    assert score("math", row(label), text) == [expected]


def test_a_right_answer_scores_1_from_a_thread(score, row):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, "math", row(r"\frac{3}{4}"), r"\boxed{0.75}", r"\boxed{x}").result() == [1, 0]


@pytest.mark.parametrize(
    "label",
    [None, " ", "work\n####", r"\boxed{}", r"\frac{1}{2", "1}", [1, 2], {"a": 1}, float("nan"), "some text " * 6],
)
def test_an_unusable_label_is_refused_with_its_row(parts_for, row, label):
    with pytest.raises(UserError, match=r"rows\.jsonl, row 1.* label"):
        parts_for({}, row(label))


def test_gsm8k(parts_for, replies, public_file):
    rows = read_rows(str(public_file("gsm8k.jsonl")), "question", "answer")
    math = parts_for({}, *rows).rewards["math"]
    for row in rows:
        work, _, answer = row.label.rpartition("#### ")
        number = int(answer.replace(",", ""))
        right = [row.label, rf"{work}\boxed{{\${number:,}}}", f"{work}The final answer is {number}."]
        wrong = [f"{work}#### {number + 1}", rf"{work}\boxed{{{number}1}}", f"{work}The final answer is {number + 1}."]
        assert math.score(replies(row, *right, *wrong)) == [1, 1, 1, 0, 0, 0], row.place
