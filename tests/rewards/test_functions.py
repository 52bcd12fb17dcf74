import pytest

from relax_core import UserError

CHAT = [{"role": "user", "content": "Why?"}]


def test_a_function_gets_what_it_names(score, function, row):
    name = function("def f(label, response_ids, prompt, *, metadata, response, x=5): return locals()")
    assert score(name, row("7", level=2), "ab") == [
        {"prompt": "Why?", "response": "ab", "response_ids": [97, 98], "label": "7", "metadata": {"level": 2}, "x": 5}
    ]


def test_kwargs_take_the_rest_and_the_constants(score, function, row):
    name = function("def f(response, scale, **rest): return scale, sorted(rest)")
    assert score({"name": name, "kwargs": {"scale": 3, "mode": "x"}}, row(None), "a") == [
        (3, ["label", "metadata", "mode", "prompt", "response_ids"])
    ]


def test_in_a_text_run_image_is_a_name_like_any_other(score, function, row):
    name = function("def f(response, image='python:3'): return image")
    assert score(name, row(), "a") == ["python:3"]
    assert score({"name": name, "kwargs": {"image": "node:26"}}, row(), "a") == ["node:26"]


def test_async_calls_run_together_and_fail_alone(scoring, function, row, replies):
    name = function("""
        import asyncio
        everyone = asyncio.Barrier(3)  # It would fail on a second event loop.
        async def f(response):
            await everyone.wait()
            if response == "hang":
                await asyncio.sleep(60)
            return float(response)
    """)
    pool = scoring({"name": name, "timeout": 2})
    assert [verdict.reward for verdict in pool.submit(replies(row(), "1", "2", "3"))()] == [1, 2, 3]
    fine, broken, hung = pool.submit(replies(row(), "1", "x", "hang"))()
    assert fine.reward == 1
    assert broken.error == "f: ValueError: could not convert string to float: 'x' (reward.py, line 8)"
    assert "reward.timeout" in hung.error


def test_verl(score, function, row):
    name = function("def f(data_source, solution_str, ground_truth, extra_info=None): return locals()")
    assert score(name, row("7", data_source="gsm8k", extra_info={"index": 4}), "a") == [
        {"data_source": "gsm8k", "solution_str": "a", "ground_truth": "7", "extra_info": {"index": 4}}
    ]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_trl_gets_lists_and_can_log(scoring, function, row, replies, kind):
    name = function(f"""
        {kind} f(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, level, **columns):
            assert (prompts, completions, completion_ids) == (["Why?"] * 2, ["a", "b"], [[97], [98]])
            assert (trainer_state.global_step, trainer_state.max_steps, columns["label"]) == (2, 7, ["1", "1"])
            log_metric("shared", 0.5)
            log_extra("own", [3, 4])
            log_extra("text", completions)
            return [level[0], None]
    """)
    parts = {"trl": {"name": name}, "one": {"name": function("def f(): return 1", "one.py")}}
    first, second = scoring({"parts": parts}).submit(replies(row(level=9), "a", "b"))()
    assert (first.reward, first.details) == (10, {"trl/shared": 0.5, "trl/own": 3})
    assert (second.reward, second.parts) == (1, {"one": 1})


@pytest.mark.parametrize("returned", ["1.0", "[1.0]", "'ab'"])
def test_trl_must_give_a_score_for_each_reply(score, function, row, returned):
    with pytest.raises(ValueError, match="not a list of 2 scores"):
        score(function(f"def f(completions): return {returned}"), row(), "a", "b")


def test_the_rewards_of_the_trl_package(scoring, function, row, replies):
    pytest.importorskip("trl")
    length = function("import trl.rewards\nf = trl.rewards.get_soft_overlong_punishment(40, 20)")
    parts = {
        "accuracy": {"name": "trl.rewards:accuracy_reward"},
        "format": {"name": "trl.rewards:think_format_reward"},
        "length": {"name": length},
    }
    half = row(prompt=CHAT, solution=r"$\frac{1}{2}$")
    verdicts = scoring({"parts": parts}, half).submit(replies(half, r"<think>hmm.</think>\boxed{0.5}", r"\boxed{2}"))()
    assert [verdict.parts for verdict in verdicts] == [
        {"accuracy": 1, "format": 1, "length": -0.5},
        {"accuracy": 0, "format": 0, "length": 0},
    ]


def test_a_file_imports_its_siblings(scoring, function, row, replies):
    function("VALUE = 2", "early_sibling.py")
    function("VALUE = 3", "late_sibling.py")
    source = """
        import math, early_sibling
        def f():
            import late_sibling
            return math.prod([early_sibling.VALUE, late_sibling.VALUE])
    """
    assert scoring({"name": function(source, "math.py")}).submit(replies(row(), "a"))()[0].reward == 6


def test_a_package_in_the_working_folder(scoring, function, row, replies, tmp_path, monkeypatch):
    (tmp_path / "my_rewards").mkdir()
    function("def f(response): return len(response)", "my_rewards/length.py")
    monkeypatch.chdir(tmp_path)
    assert scoring({"name": "my_rewards.length:f"}).submit(replies(row(), "abc"))()[0].reward == 3


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("def g(): ...", {}, "has no function 'f'. Choose from: g"),
        ("f = 3", {}, "has no function 'f'"),
        ("def f(:", {}, "failed. SyntaxError"),
        ("import not_installed", {}, "No module named 'not_installed'"),
        ("raise SystemExit(3)", {}, "failed. SystemExit"),
        ("def f(respons): ...", {}, "'respons' that cannot be filled. Did you mean response"),
        ("def f(solution_str, truth): ...", {}, "'truth' that cannot be filled"),
        ("def f(response, /): ...", {}, "positional-only"),
        ("def f(response, scale=1): ...", {"scal": 2}, "no parameter for kwargs.scal"),
        ("def f(response): ...", {"response": 2}, "would hide"),
        ("def f(response, image): ...", {}, "'image' that cannot be filled"),
        ("def f(label): ...", {}, "row 1 has no label"),
        ("def f(solution_str, ground_truth): ...", {}, "row 1 has no label"),
        ("def f(completions, solution, **rest): ...", {}, "row 1 has no column 'solution'"),
    ],
)
def test_a_mistake_in_the_function_is_a_user_error(parts_for, function, row, source, kwargs, message):
    with pytest.raises(UserError, match=message):
        parts_for({"name": function(source), "kwargs": kwargs}, row(None))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:f", "no Python file absent.py"),
        ("absent.module:f", "No module named 'absent'"),
        ("reward.py", "name the function too"),
        ("reward.py:", "write file.py:function"),
    ],
)
def test_a_mistake_in_the_name_is_a_user_error(parts_for, name, message):
    with pytest.raises(UserError, match=message):
        parts_for({"name": name})
