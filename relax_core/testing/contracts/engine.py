"""The contract of a rollout engine."""

from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest
import torch

from relax_core.interfaces.engine import Request
from relax_core.testing.contracts.model import (
    MAX_LENGTH,
    PATIENCE_SECONDS,
    PROMPTS,
    ModelContract,
    ids_of,
    requests,
    sample,
    versions_of,
)

DRAWS = 200


class EngineContract(ModelContract):
    kind = "engine"

    def test_logprobs_equal_a_plain_forward(self) -> None:
        asked = [*requests(), *requests(temperature=0.6), *requests(temperature=1.5)]
        with self.running_engine() as engine:
            self.assert_sampled_from(self.checkpoint, asked, sample(engine, asked))

    def test_logprobs_are_those_of_the_nucleus(self) -> None:
        asked = [*requests(top_p=0.8), *requests(temperature=0.6, top_p=0.5), *requests()]
        with self.running_engine() as engine:
            self.assert_sampled_from(self.checkpoint, asked, sample(engine, asked))

    def test_temperature_0_takes_the_likeliest_token(self) -> None:
        asked = requests(temperature=0)
        with self.running_engine() as engine:
            replies = sample(engine, asked)
        forward = self.plain_forward(self.checkpoint)
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            policy = self.policy(forward, np.concatenate([prompt, reply.ids[:-1]]))
            assert reply.ids.tolist() == policy[len(prompt) - 1 :].argmax(-1).tolist()
        self.assert_sampled_from(self.checkpoint, asked, replies)

    def test_tokens_are_drawn_as_often_as_their_logprobs_say(self) -> None:
        with self.running_engine() as engine:
            replies = sample(engine, [Request(PROMPTS[0], 1, seed, temperature=0.5) for seed in range(DRAWS)])
        policy = self.policy(self.plain_forward(self.checkpoint), PROMPTS[0], temperature=0.5)[-1]
        mean = policy.exp() @ policy
        standard_error = (policy.exp() @ (policy - mean) ** 2 / DRAWS).sqrt()
        drawn = policy[[int(reply.ids[0]) for reply in replies]]
        assert drawn.mean().item() == pytest.approx(mean.item(), abs=4.5 * standard_error.item())

    def test_a_seed_decides_the_reply_whatever_else_is_sampled(self) -> None:
        asked = requests()
        with self.running_engine() as engine:
            together = sample(engine, asked)
        with self.running_engine() as engine:
            apart = [sample(engine, [request])[0] for request in reversed(asked)]
        assert ids_of(together) == ids_of(apart[::-1])

    def test_each_seed_gives_another_reply(self) -> None:
        seeds = [0, 1, 2, 2**32, 2**32 + 1, 2**63 - 1]
        with self.running_engine() as engine:
            replies = sample(engine, [Request(PROMPTS[0], 8, seed) for seed in seeds])
        assert len(set(map(tuple, ids_of(replies)))) == len(seeds)

    def test_the_cap_cuts_a_reply_off(self) -> None:
        caps = [1, 5, MAX_LENGTH - len(PROMPTS[0])]
        with self.running_engine() as engine:
            replies = sample(engine, [Request(PROMPTS[0], cap, seed=0) for cap in caps])
        for cap, reply in zip(caps, replies, strict=True):
            assert (len(reply.ids), len(reply.logprobs), len(reply.versions), reply.stop) == (cap, cap, cap, "length")

    def test_each_stop_id_ends_a_reply_and_is_kept(self) -> None:
        asked = requests()
        with self.running_engine() as engine:
            unstopped = ids_of(sample(engine, asked))
            # The last is drawn just at the cap, and still finishes its reply.
            stop_ids = frozenset(ids[place] for ids, place in zip(unstopped, (0, 2, 3, -1), strict=True))
            replies = sample(engine, [replace(request, stop_ids=stop_ids) for request in asked])
        for ids, reply in zip(unstopped, replies, strict=True):
            end = next(place for place, token in enumerate(ids, 1) if token in stop_ids)
            assert (reply.ids.tolist(), len(reply.logprobs), reply.stop) == (ids[:end], end, "stop")

    def test_new_weights_leave_no_stale_cache(self) -> None:
        weights = self.changed_weights()
        with self.running_engine() as engine:
            sample(engine, requests())
            with engine.paused():
                engine.load_weights(iter(weights.items()), 1)
            self.assert_sampled_from(self.saved(weights), requests(), sample(engine, requests()))

    def test_tokens_carry_their_weights_version(self) -> None:
        with self.running_engine() as engine:
            assert versions_of(sample(engine, requests())) == {0}
            with engine.paused():
                engine.load_weights(self.changed_weights().items(), 7)
            assert versions_of(sample(engine, requests())) == {7}

    def test_weights_are_copied_unless_shared(self) -> None:
        weights = self.changed_weights()
        checkpoint = self.saved(weights)
        with self.running_engine() as engine:
            with engine.paused():
                engine.load_weights(weights.items(), 1)
                for weight in weights.values():
                    weight.zero_()
            self.assert_sampled_from(checkpoint, requests(), sample(engine, requests()))

    def test_an_unknown_weight_is_an_error(self) -> None:
        weights = self.changed_weights() | {"no.such.weight": torch.zeros(1)}
        with self.running_engine() as engine, engine.paused(), pytest.raises(Exception, match=r"no\.such\.weight"):
            engine.load_weights(weights.items(), 1)

    def test_a_missing_weight_is_an_error(self) -> None:
        weights = self.changed_weights()
        name, _ = weights.popitem()
        with self.running_engine() as engine, engine.paused(), pytest.raises(Exception, match=name):
            engine.load_weights(weights.items(), 1)

    def test_nothing_is_sampled_while_paused(self) -> None:
        with self.running_engine() as engine:
            with engine.paused():
                futures = engine.submit(requests(max_tokens=1))
                assert not wait(futures, timeout=0.2).done
            assert [len(future.result(PATIENCE_SECONDS).ids) for future in futures] == [1] * len(futures)

    def test_unfinished_replies_outlive_new_weights(self) -> None:
        weights = self.changed_weights()
        with self.running_engine() as engine:
            short, long = engine.submit([Request(PROMPTS[0], cap, seed=0) for cap in (1, 40)])
            short.result(PATIENCE_SECONDS)
            with engine.paused():
                engine.load_weights(weights.items(), 1)
            reply = long.result(PATIENCE_SECONDS)
        versions = reply.versions.tolist()
        old = versions.count(0)
        assert versions == [0] * old + [1] * (40 - old)
        if old:
            start = replace(reply, ids=reply.ids[:old], logprobs=reply.logprobs[:old])
            self.assert_sampled_from(self.checkpoint, [Request(PROMPTS[0], old, seed=0)], [start])

    def test_closing_leaves_nobody_waiting(self) -> None:
        with self.running_engine() as engine:
            futures = engine.submit(requests(max_tokens=40))
        assert all(future.done() for future in futures)
