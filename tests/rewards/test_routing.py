import pytest

from relax_core import UserError

PARTS = {
    "math": {"weight": 2, "sources": ["gsm8k"]},
    "words": {"name": "f1", "sources": ["trivia"]},
    "overlong": {"weight": 0.5},
}


def test_weighted_parts_are_chosen_for_each_row(scoring, row, replies):
    sums, trivia = row("7", data_source="gsm8k"), row("Paris", rm_type="trivia")
    pool = scoring({"parts": PARTS}, sums, trivia)
    short, long = pool.submit(replies(sums, "#### 7", "#### 7".rjust(100)))()
    assert (short.reward, short.parts) == (2, {"math": 1, "overlong": 0})
    assert (long.reward, long.parts) == (1.5, {"math": 1, "overlong": -1})
    assert pool.submit(replies(trivia, "paris"))()[0].parts == {"words": 1, "overlong": 0}


def test_a_penalty_alone_is_no_reward(parts_for, scoring, function, row, replies):
    with pytest.raises(UserError, match="row 1: no reward scores this row, as no part lists 'gsm9k'"):
        parts_for({"parts": PARTS}, row(data_source="gsm9k"))
    pool = scoring({"parts": {"mine": {"name": function("def f(): return None")}, "overlong": None}})
    (verdict,) = pool.submit(replies(row(), "a"))()
    assert (verdict.reward, verdict.error) == (None, "mine: it gave None")


def test_one_failed_part_fails_the_reply(scoring, function, row, replies):
    pool = scoring({"parts": {"f1": None, "mine": {"name": function("def f(response): return 1 / int(response)")}}})
    assert [verdict.reward for verdict in pool.submit(replies(row("1"), "1", "0"))()] == [2, None]


def test_rm_type_replaces_a_built_in_reward_but_not_a_function(parts_for, function, row):
    typed = row(rm_type="f1")
    parts = parts_for({"name": "dapo"}, row(), typed)
    assert (parts.of(row()), parts.of(typed)) == (["dapo"], ["f1"])
    assert parts_for({"name": function("def f(): ...")}, typed).of(typed) == ["f"]


def test_rm_type_cannot_run_code(parts_for, function, row, tmp_path):
    name = function(f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef f(): ...")
    for rm_type in (name, "os:getpid", "function", "http", {"name": "function", "path": name}, "${oc.env:HOME}"):
        with pytest.raises(UserError, match="row 1: rm_type"):
            parts_for({}, row(rm_type=rm_type, path=name))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "mth"}, "Did you mean math"),
        ({"wieght": 2}, "Unknown key reward.wieght"),
        ({"name": "f1", "parts": PARTS}, "not both"),
        ({"parts": {"f1": 2}}, "reward.parts.f1 is a section"),
        ({"parts": {"mean": {"name": "f1"}}}, "taken by a metric"),
        ({"parts": {"overlong": {"buffer": 2}}}, "reward.parts.overlong.buffer must be at most 1"),
        ({"weight": float("nan")}, "reward.weight must be a finite number"),
    ],
)
def test_a_mistake_in_the_section_is_a_user_error(parts_for, section, message):
    with pytest.raises(UserError, match=message):
        parts_for(section)
