import pytest

from relax_core import UserError


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("Answer: 1200", True),
        ("Answer: 3\nNo.\n**Answer:** $1,200$.", True),
        (r"answer: \(\boxed{1200}\)", True),
        ("Answer: x = 1200", True),
        ("Answer: 1200\nAnswer: 3", False),
        ("Answer: 1200 or 3", False),
        ("Answer: 1200\n" + "." * 300, False),
        (r"\boxed{1200}", False),
    ],
)
def test_dapo(score, row, text, right):
    assert score("dapo", row(1200.0), text) == [{"score": 1 if right else -1, "acc": right}]


def test_f1_counts_shared_words(score, row):
    texts = ["Eiffel tower!", "a tower in Paris", "tower tower", "Louvre", ""]
    assert score("f1", row("The Eiffel Tower"), *texts) == pytest.approx([1, 0.4, 0.5, 0, 0])
    assert score("f1", row(["NYC", "New York"]), "new york", "nyc") == [1, 1]
    assert score("f1", row("A"), "a", "b") == [1, 0]


def test_boxed_f1_reads_only_the_box(score, row):
    paris = row("Paris", rm_type="boxed_f1")
    assert score("math", paris, r"I think \boxed{\text{Paris}}", "Paris", r"Paris \boxed{Rome}") == [1, 0, 0]


@pytest.mark.parametrize("label", ["B", "<answer> B </answer>"])
def test_multiple_choice_needs_tags(score, row, label):
    right = ["<answer>B</answer>", "<answer>A</answer> no, <answer>\n(b).</answer>"]
    wrong = ["B", "", "<answer>B", "B</answer>", "<answer></answer>", "<answer>A, B</answer>"]
    assert score("multiple_choice", row(label), *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_overlong_falls_over_the_buffer(score, row):
    texts = ["x" * length for length in (1, 80, 90, 100)]
    assert score("overlong", row(), *texts) == pytest.approx([0, 0, -0.5, -1])
    assert score({"name": "overlong", "buffer": 0.5}, row(), *texts) == pytest.approx([0, -0.6, -0.8, -1])


@pytest.mark.parametrize(
    ("name", "label"),
    [("dapo", "1/2"), ("dapo", 0.5), ("f1", []), ("f1", "?"), ("f1", None), ("multiple_choice", "<answer></answer>")],
)
def test_an_unusable_label_is_refused(parts_for, row, name, label):
    with pytest.raises(UserError, match=r"row 1.* label"):
        parts_for({"name": name}, row(label))
