"""The contract of a weight-sync strategy."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from relax_core.interfaces.engine import Engine
from relax_core.job import Job
from relax_core.testing.contracts.model import MAX_LENGTH, ModelContract, ids_of, requests, sample, versions_of


class WeightSyncContract(ModelContract):
    kind = "weight_sync"

    # The config section of the engine that receives the weights.
    engine: Mapping[str, Any] = {"name": "embedded"}

    def job_on(self, checkpoint: Path) -> Job:
        job = super().job_on(checkpoint)
        job.config.engine = dict(self.engine)
        return job

    def running_engine(self, checkpoint: Path | None = None) -> closing[Engine]:
        job = self.job_on(checkpoint) if checkpoint else self.job
        (engines := job.component("engine")).prepare(job)
        self.subject.check(engines)
        return closing(engines.start(job, MAX_LENGTH))

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        with engine.paused():
            self.subject.push(iter(weights), engine, version)

    def test_the_engine_samples_as_a_fresh_one_would(self) -> None:
        weights = self.changed_weights()
        checkpoint = self.saved(weights)
        with self.running_engine() as engine:
            sample(engine, requests())
            self.push(weights.items(), engine, 1)
            replies = sample(engine, requests())
        self.assert_sampled_from(checkpoint, requests(), replies)
        with self.running_engine(checkpoint) as fresh:
            assert ids_of(replies) == ids_of(sample(fresh, requests()))

    def test_later_pushes_arrive(self) -> None:
        weights, updated, last = (self.changed_weights(seed) for seed in range(3))
        with self.running_engine() as engine:
            self.push(weights.items(), engine, 0)
            # An optimizer changes tensors in place, while a sharded backend gathers new ones.
            with engine.paused():
                self.subject.push(((name, x.copy_(updated[name])) for name, x in weights.items()), engine, 1)
            self.assert_sampled_from(self.saved(updated), requests(), sample(engine, requests()))
            self.push(last.items(), engine, 2)
            self.assert_sampled_from(self.saved(last), requests(), sample(engine, requests()))

    def test_the_version_arrives(self) -> None:
        with self.running_engine() as engine:
            self.push(self.changed_weights().items(), engine, 7)
            assert versions_of(sample(engine, requests())) == {7}

    def test_the_weights_are_read_to_the_end_and_left_unchanged(self) -> None:
        weights = self.changed_weights()
        stream = iter(weights.items())
        with self.running_engine() as engine:
            self.push(stream, engine, 1)
        assert not dict(stream).keys()
        torch.testing.assert_close(weights, self.changed_weights(), atol=0, rtol=0)

    def test_an_unknown_weight_is_an_error(self) -> None:
        weights = self.changed_weights() | {"no.such.weight": torch.zeros(1)}
        with self.running_engine() as engine, pytest.raises(Exception, match=r"no\.such\.weight"):
            self.push(weights.items(), engine, 1)
