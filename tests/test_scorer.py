from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from relax_core import RunError
from relax_core.interfaces.engine import Query
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job


def scorer_of(folder, *overrides):
    job = tiny_job(folder, overrides)
    return closing(job.component("engine", "embedded").start_scorer(job, 900))


def queries(rng):
    """Replies that share a prompt, more tokens than one micro-batch holds, and the shortest query there is."""
    prompt = rng.integers(3, VOCAB_SIZE, 40)
    tails = [rng.integers(3, VOCAB_SIZE, size) for size in (1, 9, 9, 700, 800, 600)]
    asked = [Query(np.append(prompt, tail).astype(np.int32), 40, (200, 7)) for tail in tails]
    return [*asked, asked[1], Query(asked[0].ids, 41, (9, 7, 9)), Query(asked[2].ids, 1), Query(asked[0].ids[:1], 1)]


@pytest.mark.parametrize(("kind", "deterministic"), [("llama", True), ("gemma2", False), ("lfm2", False)])
def test_scores_are_those_of_transformers_on_each_query_alone(tiny, kind, deterministic):
    folder = tiny(kind, vocab_size=VOCAB_SIZE + 5)
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    asked = queries(np.random.default_rng(0))
    with scorer_of(folder, f"run.deterministic={deterministic}") as scorer:
        futures = [*scorer.score(asked[:5]), *scorer.score(asked[5:7]), *scorer.score([]), *scorer.score(asked[7:])]
        answers = [future.result() for future in futures]
    for query, scores in zip(asked, answers, strict=True):
        with torch.no_grad():
            logp = plain(torch.tensor(query.ids)[None].long()).logits[0, :, :VOCAB_SIZE].log_softmax(-1).numpy()
        expected = logp[np.arange(query.start - 1, len(query.ids) - 1), query.ids[query.start :]]
        np.testing.assert_allclose(scores.logprobs, expected, atol=2e-4)
        np.testing.assert_allclose(scores.candidates, logp[-1, list(query.candidates)], atol=2e-4)


def test_a_shared_prompt_is_read_once(tiny):
    read = []

    def count(layer, inputs):
        if type(layer) is torch.nn.Embedding:
            read.append(inputs[0].numel())

    prompt = np.arange(3, 203, dtype=np.int32)
    with scorer_of(tiny()) as scorer, torch.nn.modules.module.register_module_forward_pre_hook(count):
        for future in scorer.score([Query(np.append(prompt, [token, 5]), 202, (9,)) for token in range(8)]):
            future.result()
    assert read == [200 + 8 * 2]


def test_bad_queries_and_a_closed_scorer_are_refused(tiny):
    ids = np.array([5, 6, 7], np.int32)
    with scorer_of(tiny()) as scorer:
        for query in (Query(ids, 0), Query(ids, 4), Query(ids, 1, (VOCAB_SIZE,)), Query(np.resize(ids, 901), 1)):
            with pytest.raises(ValueError, match="A query"):
                scorer.score([query])
        futures = [future for _ in range(20) for future in scorer.score([Query(np.resize(ids, 900), 1)])]
    assert all(future.done() for future in futures)
    with pytest.raises(RunError, match="closed"):
        scorer.score([Query(ids, 1)])
