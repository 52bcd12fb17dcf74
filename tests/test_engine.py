import time
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from relax_core import UserError
from relax_core.builtin.engine.sampling import Rows, Sampler
from relax_core.interfaces.engine import Request
from relax_core.testing.tiny import ARCHITECTURES, VOCAB_SIZE, tiny_job, write_tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STOP_IDS = frozenset(range(0, VOCAB_SIZE, 16))


def started(model, *overrides, max_length=64):
    job = tiny_job(model, overrides)
    return closing(job.component("engine", "embedded").start(job, max_length))


def sample(engine, requests):
    return [future.result(120) for future in engine.submit(requests)]


def requests_at(*temperatures, max_tokens=20, **settings):
    """Groups of three, whose prompts share some tokens with other groups too."""
    rng = np.random.default_rng(0)
    shared = rng.integers(0, VOCAB_SIZE, 12, np.int32)
    prompts = [shared[:1], shared, np.append(shared[:7], rng.integers(0, VOCAB_SIZE, 20, np.int32))]
    rows = [(prompt, temperature) for prompt in prompts for temperature in temperatures for _ in range(3)]
    settings = {"stop_ids": STOP_IDS} | settings
    return [
        Request(prompt, max_tokens, seed, temperature, **settings) for seed, (prompt, temperature) in enumerate(rows)
    ]


@torch.no_grad()
def plain_logprobs(network, request, completion):
    ids = torch.tensor([*request.prompt, *completion.ids])
    logits = network(ids[None]).logits[0, len(request.prompt) - 1 : -1, :VOCAB_SIZE]
    return (logits / (request.temperature or 1)).log_softmax(-1)


def largest_error(model, requests, completions):
    network = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    return max(
        np.abs(plain_logprobs(network, request, done)[range(len(done.ids)), done.ids].numpy() - done.logprobs).max()
        for request, done in zip(requests, completions, strict=True)
    )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_equal_a_plain_forward_at_any_temperature(tiny, kind):
    requests = requests_at(1.0, 0.3, 1.7, 0.0)
    with started(tiny(kind)) as engine:
        assert largest_error(tiny(kind), requests, sample(engine, requests)) < 1e-4


@needs_gpu
@pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("qwen3", "float32", 1e-4), ("qwen3_moe", "bfloat16", 2)])
def test_compiled_blocks_give_the_same_logprobs(tiny, kind, dtype, tolerance):
    requests = requests_at(1.0, 0.7)
    with started(tiny(kind), "model.compile=true", f"model.dtype={dtype}") as engine:
        completions = sample(engine, requests)
    assert largest_error(tiny(kind), requests, completions) < tolerance
    if dtype == "float32":
        with started(tiny(kind)) as engine:
            assert [c.ids.tolist() for c in sample(engine, requests)] == [c.ids.tolist() for c in completions]


@pytest.mark.parametrize(("kind", "packs"), [(kind, kind != "lfm2") for kind in ARCHITECTURES])
def test_only_models_with_state_outside_attention_lose_the_fast_path(tiny, kind, packs):
    assert tiny_job(tiny(kind)).bridge.load(str(tiny(kind))).packs == packs


def test_temperature_zero_takes_the_likeliest_token(tiny):
    requests = requests_at(0.0)
    network = AutoModelForCausalLM.from_pretrained(tiny())
    with started(tiny()) as engine:
        for request, done in zip(requests, sample(engine, requests), strict=True):
            assert plain_logprobs(network, request, done).argmax(-1).tolist() == done.ids.tolist()


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_draws_follow_the_distribution(top_p):
    draws, probabilities = 40_000, torch.tensor([0.3, 0.02, 0.08, 0.0, 0.25, 0.04, 0.15, 0.01, 0.03, 0.12, 0.0])
    zeros, ones = torch.zeros(draws, dtype=torch.long), torch.ones(draws)
    rows = Rows(zeros, torch.arange(draws) % 200, torch.arange(draws) // 200, zeros, ones, ones * top_p)
    tokens, logprobs = Sampler(11, torch.device("cpu"))(probabilities.log().expand(draws, -1), rows, nucleus=top_p < 1)
    expected = probabilities * (probabilities > 0.1) / 0.82 if top_p < 1 else probabilities
    counts = tokens.bincount(minlength=11)
    assert not counts[expected == 0].any()
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected).sqrt()).all()
    torch.testing.assert_close(logprobs, expected.log()[tokens])


@pytest.mark.parametrize("limit", ["engine.cache_tokens=64", "engine.max_batch=2"])
def test_a_full_cache_or_batch_delays_replies_and_does_not_change_them(tiny, limit):
    requests = requests_at(1.0, 0.8, max_tokens=30)
    with started(tiny()) as engine:
        roomy = sample(engine, requests)
    with started(tiny(), limit) as engine:
        for _ in range(2):  # A second round shows any cell that was never given back.
            crowded = sample(engine, requests)
    assert [c.ids.tolist() for c in crowded] == [c.ids.tolist() for c in roomy]
    assert largest_error(tiny(), requests, crowded) < 1e-4


def test_a_cache_too_small_for_one_reply_is_refused_by_name(tiny):
    with pytest.raises(UserError, match=r"engine\.cache_tokens"):
        started(tiny(), "engine.cache_tokens=63")


def test_a_group_differs_and_repeats_whatever_it_is_batched_with(tiny):
    requests = requests_at(1.0, stop_ids=frozenset())
    with started(tiny()) as engine:
        together = [c.ids.tolist() for c in sample(engine, requests)]
        alone = [sample(engine, [request])[0].ids.tolist() for request in requests]
    assert together == alone
    assert len(set(map(tuple, together))) == len(requests)


def test_each_stop_id_finishes_a_reply_and_the_cap_truncates_it(tiny):
    with started(tiny()) as engine:
        completions = sample(engine, requests_at(1.0, 1.1, 1.2, max_tokens=9))
    for done in completions:
        assert STOP_IDS.isdisjoint(done.ids[:-1].tolist())
        assert done.stop == ("stop" if done.ids[-1] in STOP_IDS else "length")
        assert done.stop == "stop" or len(done.ids) == 9
    assert len({done.ids[-1] for done in completions if done.stop == "stop"}) > 1
    assert any(done.stop == "length" for done in completions)


def test_the_checkpoints_generation_config_gives_end_tokens_and_nothing_else(tiny, tmp_path):
    model = write_tiny_model(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=[0, 7]).save_pretrained(model)
    with started(model) as shipped, started(tiny()) as plain:
        replies = [[c.ids.tolist() for c in sample(engine, requests_at(1.0))] for engine in (shipped, plain)]
    assert replies[0] == replies[1]
    assert tiny_job(model).stop_ids == {0, 7, 2}


def test_rows_of_the_head_past_the_tokenizer_are_never_drawn(tiny):
    model, requests = tiny("qwen3", vocab_size=4 * VOCAB_SIZE), requests_at(1.0)
    with started(model) as engine:
        completions = sample(engine, requests)
    assert max(done.ids.max() for done in completions) < VOCAB_SIZE
    assert largest_error(model, requests, completions) < 1e-4


def test_new_weights_replace_every_trace_of_the_old(tiny):
    requests, other = requests_at(1.0), tiny(seed=1)
    with started(tiny()) as engine:
        sample(engine, requests)
        with engine.paused():
            engine.load_weights(AutoModelForCausalLM.from_pretrained(other).named_parameters(), 5)
        completions = sample(engine, requests)
    assert largest_error(other, requests, completions) < 1e-4
    assert {version for done in completions for version in done.versions} == {5}


def test_an_update_does_not_write_to_tensors_that_were_shared_before(tiny):
    lent, other = (AutoModelForCausalLM.from_pretrained(tiny(seed=seed)) for seed in (1, 2))
    before = {name: tensor.clone() for name, tensor in lent.state_dict().items()}
    with started(tiny()) as engine, engine.paused():
        engine.load_weights(lent.named_parameters(), 1, share=True)
        engine.load_weights(other.named_parameters(), 2)
    torch.testing.assert_close(lent.state_dict(), before, atol=0, rtol=0)


def test_an_update_in_flight_marks_the_tokens_after_it(tiny):
    weights = list(AutoModelForCausalLM.from_pretrained(tiny(seed=1)).named_parameters())
    with started(tiny(), max_length=1024) as engine:
        short, long = engine.submit([Request(np.array([3], np.int32), length, 0) for length in (2, 1000)])
        short.result()
        with engine.paused():
            time.sleep(0.05)
            assert not long.done()
            engine.load_weights(weights, 1)
        versions = long.result().versions
    assert (versions[0], versions[-1]) == (0, 1)
    assert (np.diff(versions) >= 0).all()


def test_a_failure_in_the_engine_reaches_the_caller(tiny):
    with started(tiny()) as engine:
        with pytest.raises(ValueError, match="outside"):
            engine.submit([Request(np.array([VOCAB_SIZE], np.int32), 4, 0)])
        with pytest.raises((ValueError, RuntimeError), match=r"(?i)overflow"):
            sample(engine, [Request(np.array([1], np.int32), 4, seed=2**70)])
