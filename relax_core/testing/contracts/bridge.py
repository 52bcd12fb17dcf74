"""The contract of a model bridge."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pytest
import torch
from torch import Tensor

from relax_core.errors import UserError
from relax_core.interfaces.bridge import LanguageModel
from relax_core.modeling.heads import LogProbHead
from relax_core.modeling.packing import MicroBatch
from relax_core.modeling.scorer import Scorer
from relax_core.samples import Ids, Sample
from relax_core.testing.contracts.model import PROMPTS, ModelContract, requests, sample

SEQUENCES = [np.append(prompt, np.arange(20, 27, dtype=np.int32) + index) for index, prompt in enumerate(PROMPTS)]


class BridgeContract(ModelContract):
    kind = "bridge"

    @cached_property
    def model(self) -> LanguageModel:
        return self.job.bridge.load(str(self.checkpoint))

    def logprobs(self, model: LanguageModel, sequences: Sequence[Ids]) -> list[Tensor]:
        """What a trainer gets for each token but the first, with all of `sequences` in one micro-batch."""
        scorer = Scorer(model, LogProbHead(self.job.model.vocab_size), compiles=False)
        samples = [Sample(ids, np.arange(len(ids)) > 0) for ids in sequences]
        rows = scorer(MicroBatch(samples, torch.device("cpu"), packed=model.packs))["logp"]
        return [row[: len(ids) - 1] for row, ids in zip(rows, sequences, strict=True)]

    def assert_close(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        torch.testing.assert_close(actual, expected, atol=self.tolerance, rtol=0, check_dtype=False)

    def test_inspect_agrees_with_the_tokenizer(self) -> None:
        info = self.job.model
        assert info.vocab_size == max(info.tokenizer.get_vocab().values()) + 1, "Padding rows are not tokens."
        assert info.tokenizer.eos_token_id in {*info.eos_ids, None}

    def test_a_folder_with_no_checkpoint_is_a_user_error(self) -> None:
        (empty := self.folder / "empty").mkdir()
        with pytest.raises(UserError):
            self.subject.inspect(str(empty))

    def test_the_network_holds_every_weight_and_block(self) -> None:
        assert set(self.model.parameters()) == set(self.model.network.parameters())
        assert set() < set(self.model.blocks()) <= set(self.model.network.modules())

    def test_logprobs_equal_a_plain_forward(self) -> None:
        forward = self.plain_forward(self.checkpoint)
        for ids in SEQUENCES:
            expected = self.policy(forward, ids[:-1])[range(len(ids) - 1), ids[1:].tolist()]
            self.assert_close(self.logprobs(self.model, [ids]), [expected])

    def test_a_micro_batch_equals_separate_samples(self) -> None:
        together = self.logprobs(self.model, SEQUENCES)
        apart = [self.logprobs(self.model, [ids])[0] for ids in SEQUENCES]
        self.assert_close(together, apart)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.assert_close(
            *(
                torch.autograd.grad(torch.cat(rows).mean(), trained, materialize_grads=True)
                for rows in (together, apart)
            )
        )

    def test_nothing_leaks_between_samples(self) -> None:
        watched = SEQUENCES[0] + 10
        # Packing sorts by id, so the watched sample has a neighbour on each side.
        before, after = (self.logprobs(self.model, [watched - shift, watched, watched + shift])[1] for shift in (3, 10))
        self.assert_close([after], [before])

    def test_dropout_is_off(self) -> None:
        self.assert_close(self.logprobs(self.model, SEQUENCES), self.logprobs(self.model, SEQUENCES))

    @torch.no_grad()
    def test_each_load_is_a_new_copy(self) -> None:
        expected = self.logprobs(self.model, SEQUENCES)
        for parameter in self.model.parameters():
            parameter.zero_()
        self.assert_close(self.logprobs(self.job.bridge.load(str(self.checkpoint)), SEQUENCES), expected)

    def test_saved_weights_load_unchanged(self, dtype: torch.dtype = torch.float32) -> None:
        weights = {name: weight.to(dtype) for name, weight in self.changed_weights().items()}
        loaded = self.job.bridge.load(str(self.saved(weights)))
        torch.testing.assert_close(dict(loaded.network.named_parameters()), weights, atol=0, rtol=0)

    def test_the_checkpoints_precision_is_kept(self) -> None:
        self.test_saved_weights_load_unchanged(torch.bfloat16)

    def test_a_missing_weight_is_an_error(self) -> None:
        weights = self.changed_weights()
        weights.popitem()
        with pytest.raises(Exception):  # noqa: B017
            self.job.bridge.load(str(self.saved(weights)))

    def test_the_engine_agrees_with_the_trainer(self) -> None:
        with self.running_engine() as engine:
            replies = sample(engine, requests())
        sequences = [np.concatenate([prompt, reply.ids]) for prompt, reply in zip(PROMPTS, replies, strict=True)]
        for reply, row in zip(replies, self.logprobs(self.model, sequences), strict=True):
            self.assert_close([torch.tensor(reply.logprobs)], [row[-len(reply.ids) :]])
