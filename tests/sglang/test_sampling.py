"""The engine sglang, on a real server."""

from concurrent.futures import wait
from contextlib import closing

import numpy as np
import pytest

from relax_core import RunError, UserError
from relax_core.interfaces.engine import Query, Request
from relax_core.testing import contracts
from relax_core.testing.contracts.model import PROMPTS, ids_of, requests, sample
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job

from .support import ON_SERVERS, PATIENCE_SECONDS, OnQwen3, call, eventually, is_decoding, processes_of

pytestmark = ON_SERVERS


class TestEngine(OnQwen3, contracts.EngineContract):
    component = "sglang"

    @pytest.fixture(autouse=True)
    def attach(self, servers):
        self.options, self.server = {"urls": [servers[0].url]}, servers[0]

    def test_scores_are_those_of_a_plain_forward(self):
        ids = np.concatenate(PROMPTS)
        asked = [Query(ids, 9, (200, 7)), Query(ids, 1), Query(ids, len(ids), (9, 7, 9)), Query(ids[:1], 1, (3,))]
        with closing(self.job.component("engine").start_scorer(self.job, len(ids))) as scorer:
            answers = [future.result(PATIENCE_SECONDS) for future in scorer.score(asked)]
        for query, scores in zip(asked, answers, strict=True):
            policy = self.policy(self.plain_forward(self.checkpoint), query.ids).numpy()
            expected = policy[np.arange(query.start - 1, len(query.ids) - 1), query.ids[query.start :]]
            np.testing.assert_allclose(scores.logprobs, expected, atol=self.tolerance)
            np.testing.assert_allclose(scores.candidates, policy[-1, list(query.candidates)], atol=self.tolerance)

    def test_offloading_can_be_repeated_and_loses_no_reply(self):
        request = Request(PROMPTS[0], 200, seed=0)
        with closing(self.job.component("engine").start(self.job, 400)) as engine:
            (running,) = engine.submit([request])
            eventually(lambda: is_decoding(self.server))
            for _ in range(2):
                engine.offload()
                engine.offload()
                assert not is_decoding(self.server)
                assert not wait([running, *engine.submit(requests())], timeout=0.2).done
                engine.onload()
                engine.onload()
            replies = [running.result(PATIENCE_SECONDS), *sample(engine, [request])]
        assert ids_of(replies[:1]) == ids_of(replies[1:])
        self.assert_sampled_from(self.checkpoint, [request] * 2, replies)

    def test_an_id_outside_the_vocabulary_is_not_sent(self):
        with self.running_engine() as engine:
            for token in (-1, VOCAB_SIZE, 10**6):
                with pytest.raises(ValueError, match="outside"):
                    engine.submit([Request(np.array([5, token], np.int32), 2, seed=0)])
            assert len(sample(engine, requests())) == len(PROMPTS)

    def test_the_models_own_end_token_ends_no_reply_unasked(self):
        asked = [Request(PROMPTS[0], 40, seed, temperature=3.0) for seed in range(24)]
        never_drawn = frozenset({VOCAB_SIZE})
        with self.running_engine() as engine:
            plain = [(request, reply) for request, reply in zip(asked, sample(engine, asked), strict=True)]
            request, reply = next(pair for pair in plain if 0 in pair[1].ids[:-1])
            again = sample(engine, [Request(request.prompt, 40, request.seed, 3.0, stop_ids=never_drawn)])
        assert ids_of(again) == ids_of([reply])
        self.assert_sampled_from(self.checkpoint, [request], again)

    def test_each_span_of_a_reply_comes_from_its_own_weights(self):
        weights, request = self.changed_weights(), Request(PROMPTS[0], 300, seed=0)
        with closing(self.job.component("engine").start(self.job, 400)) as engine:
            with engine.paused():
                engine.load_weights(self.changed_weights(1).items(), 1)
            (future,) = engine.submit([request])
            eventually(lambda: is_decoding(self.server))
            with engine.paused():
                engine.load_weights(weights.items(), 2)
            reply = future.result(PATIENCE_SECONDS)
        old = reply.versions.tolist().count(1)
        assert 0 < old < 300 and reply.versions.tolist() == [1] * old + [2] * (300 - old)
        for span, source in ((slice(old), self.changed_weights(1)), (slice(old, None), weights)):
            policy = self.policy(self.plain_forward(self.saved(source)), np.concatenate([PROMPTS[0], reply.ids[:-1]]))
            expected = policy[len(PROMPTS[0]) - 1 :][range(300), reply.ids.tolist()]
            assert reply.logprobs[span].tolist() == pytest.approx(expected[span].tolist(), abs=self.tolerance)

    def test_nothing_is_sampled_after_an_update_that_is_rejected(self):
        with self.running_engine() as engine:
            with engine.paused(), pytest.raises(ValueError, match="lacks"):
                engine.load_weights(list(self.changed_weights().items())[:-1], 1)
            with pytest.raises(ValueError, match="lacks"):
                engine.submit(requests())

    def test_foreign_weights_are_never_sampled_from(self):
        foreign = self.saved(self.changed_weights())
        with self.running_engine() as engine:
            call(self.server, "/update_weights_from_disk", model_path=str(foreign), weight_version="theirs")
            self.assert_sampled_from(self.checkpoint, requests(), sample(engine, requests()))

    def test_a_server_that_a_killed_run_left_in_an_update_is_usable(self):
        call(self.server, "/pause_generation", mode="retract")
        call(self.server, "/begin_weight_update")
        with self.running_engine() as engine:
            self.assert_sampled_from(self.checkpoint, requests(), sample(engine, requests()))

    def test_a_server_that_does_not_fit_is_refused(self, tiny, monkeypatch):
        with pytest.raises(UserError, match="serves a qwen3 model"):
            self.running_engine(tiny("llama"))
        with pytest.raises(UserError, match="holds 1024 tokens"):
            self.job.component("engine").start(self.job, 2000)
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another")
        with pytest.raises(UserError, match="401"):
            self.running_engine()


def test_a_hung_server_ends_the_run_if_it_is_the_only_one(servers, url, qwen3):
    job = tiny_job(qwen3)
    workers = processes_of(servers[0])
    (scheduler,) = (process for process in workers if "scheduler" in " ".join(process.cmdline()))
    with closing(job.build("engine", "sglang", {"urls": [url], "timeout": 1}, key="engine").start(job, 64)) as engine:
        scheduler.suspend()
        try:
            with pytest.raises(RunError, match="no server is left"):
                sample(engine, requests())
        finally:
            scheduler.resume()
