"""Each suite fails on a component that is wrong in one way, in the check that is meant to notice."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from relax_core.interfaces.estimator import Estimate
from relax_core.registry import Registry
from relax_core.samples import Sample
from relax_core.testing import contracts

FAULTS = []
load = Registry().load


def fails(suite, check, **settings):
    """Declare that `suite` must reject the decorated component in its test `check`."""

    def declare(component):
        FAULTS.append(pytest.param(suite, check, {"component": component, **settings}, id=component.__name__))
        return component

    return declare


def estimator_fault(check):
    """Turns a function from outcomes to advantages into an estimator that claims to work per group."""

    def declare(advantages):
        methods = {"estimate": lambda self, outcomes: Estimate(advantages(outcomes))}
        return fails(contracts.EstimatorContract, check)(type(advantages.__name__, (DrGrpo,), methods))

    return declare


def altering(base, method, suite, check, **settings):
    """Turns a function that spoils what `base.method` returns into a subclass that applies it."""

    def declare(spoil):
        def spoilt(self, *arguments):
            result = getattr(base, method)(self, *arguments)
            spoil(result)
            return result

        fails(suite, check, **settings)(type(spoil.__name__, (base,), {method: spoilt}))
        return spoil

    return declare


def bridge_fault(check, **settings):
    return altering(HfBridge, "load", contracts.BridgeContract, check, **settings)


def engine_fault(check):
    return altering(load("engine", "embedded"), "start", contracts.EngineContract, check)


def change_requests(engine, change):
    submit = engine.submit
    engine.submit = lambda requests: submit([replace(r, **change(i, r)) for i, r in enumerate(requests)])


DrGrpo, HfBridge, ChatMl = load("estimator", "dr_grpo"), load("bridge", "hf"), load("dialect", "chatml")
Colocated, Ppo, Math = load("weight_sync", "colocated"), load("loss", "ppo"), load("reward", "math")


@estimator_fault("test_advantages_are_finite_for_uneven_groups")
def wrong_shape(outcomes):
    return outcomes.rewards[:, None]


@estimator_fault("test_advantages_are_finite_for_equal_rewards")
def no_epsilon(outcomes):
    return outcomes.centred(outcomes.rewards) / outcomes.group_std(outcomes.rewards)


@estimator_fault("test_advantages_are_finite_for_groups_of_one")
def needs_company(outcomes):
    return outcomes.centred(outcomes.rewards) / (outcomes.group_size() - 1)


@estimator_fault("test_a_better_reward_gets_a_higher_advantage")
def wrong_sign(outcomes):
    return -outcomes.centred(outcomes.rewards)


@estimator_fault("test_the_order_of_samples_does_not_matter")
def takes_neighbours_for_groups(outcomes):
    pairs = outcomes.rewards.view(-1, 2)
    return (pairs - pairs.mean(-1, keepdim=True)).flatten()


@estimator_fault("test_group_ids_are_only_names")
def takes_ids_for_numbers(outcomes):
    return replace(outcomes, groups=outcomes.groups.clamp(max=64)).centred(outcomes.rewards)


@estimator_fault("test_padding_is_ignored")
def divides_by_the_padded_length(outcomes):
    return outcomes.centred(outcomes.rewards) / outcomes.mask.shape[1]


@estimator_fault("test_per_group_is_claimed_only_if_groups_are_independent")
def one_baseline_for_all(outcomes):
    return outcomes.rewards - outcomes.rewards.mean()


@estimator_fault("test_the_outcomes_are_left_unchanged")
def works_in_place(outcomes):
    return outcomes.rewards.sub_(0.5)


@fails(contracts.EstimatorContract, "test_the_smallest_allowed_group_gives_a_signal")
class AllowsGroupsOfOne(DrGrpo):
    min_group_size = 1


@fails(contracts.EstimatorContract, "test_a_critic_gets_returns")
class NoReturns(DrGrpo):
    needs_critic = True


@bridge_fault("test_logprobs_equal_a_plain_forward", model_type="gemma2")
def forgets_the_soft_cap(model):
    model.logits = model.network.get_output_embeddings().forward


@bridge_fault("test_a_micro_batch_equals_separate_samples")
def counts_its_own_positions(model):
    hidden = model.hidden
    model.hidden = lambda ids, positions, attention: hidden(ids, torch.arange(len(ids)), attention)


@bridge_fault("test_the_engine_agrees_with_the_trainer")
@bridge_fault("test_nothing_leaks_between_samples")
def mixes_neighbouring_tokens(model):
    model.network.get_input_embeddings().register_forward_hook(lambda layer, inputs, x: x + x.roll(1, -2))


@bridge_fault("test_dropout_is_off", model_type="gpt2")
def leaves_dropout_on(model):
    model.train()


@bridge_fault("test_saved_weights_load_unchanged")
def saves_its_own_weights(model):
    model.save = lambda weights, folder: model.network.save_pretrained(folder)


@bridge_fault("test_the_checkpoints_precision_is_kept")
def loads_in_float32(model):
    model.float()


@fails(contracts.BridgeContract, "test_each_load_is_a_new_copy")
class LoadsOnce(HfBridge):
    model = None

    def load(self, path):
        self.model = self.model or super().load(path)
        return self.model


@fails(contracts.BridgeContract, "test_inspect_agrees_with_the_tokenizer")
class CountsPaddingRows(HfBridge):
    def inspect(self, path):
        return replace(super().inspect(path), vocab_size=self.load(path).network.config.vocab_size)


@engine_fault("test_logprobs_equal_a_plain_forward")
def ignores_temperature(engine):
    change_requests(engine, lambda index, request: {"temperature": 1.0})


@engine_fault("test_logprobs_are_those_of_the_nucleus")
def ignores_top_p(engine):
    change_requests(engine, lambda index, request: {"top_p": 1.0})


@engine_fault("test_tokens_are_drawn_as_often_as_their_logprobs_say")
def draws_too_hot(engine):
    change_requests(engine, lambda index, request: {"temperature": 2 * request.temperature})


@engine_fault("test_a_seed_decides_the_reply_whatever_else_is_sampled")
def seeds_by_place_in_the_batch(engine):
    change_requests(engine, lambda index, request: {"seed": request.seed + index})


@engine_fault("test_each_seed_gives_another_reply")
def cuts_seeds_to_32_bits(engine):
    change_requests(engine, lambda index, request: {"seed": request.seed % 2**32})


@engine_fault("test_each_stop_id_ends_a_reply_and_is_kept")
def knows_one_stop_id(engine):
    change_requests(engine, lambda index, request: {"stop_ids": frozenset(sorted(request.stop_ids)[:1])})


@engine_fault("test_the_cap_cuts_a_reply_off")
def stops_a_token_early(engine):
    change_requests(engine, lambda index, request: {"max_tokens": max(1, request.max_tokens - 1)})


@engine_fault("test_new_weights_leave_no_stale_cache")
def remembers_replies(engine):
    submit, known = engine.submit, {}
    engine.submit = lambda requests: [known.setdefault(r.seed, *submit([r])) for r in requests]


@engine_fault("test_weights_are_copied_unless_shared")
def always_shares(engine):
    load_weights = engine.load_weights
    engine.load_weights = lambda weights, version: load_weights(weights, version, share=True)


@engine_fault("test_an_unknown_weight_is_an_error")
def skips_unknown_weights(engine):
    load_weights = engine.load_weights
    engine.load_weights = lambda weights, version: load_weights([w for w in weights if "model" in w[0]], version)


@engine_fault("test_nothing_is_sampled_while_paused")
def never_pauses(engine):
    submit = engine.submit
    engine.paused = nullcontext
    # Waiting here keeps the outcome from depending on the machine's speed.
    engine.submit = lambda requests: [future for future in submit(requests) if future.result()]


@fails(contracts.WeightSyncContract, "test_the_engine_samples_as_a_fresh_one_would")
class RoundsTheWeights(Colocated):
    def push(self, weights, engine, version):
        super().push(((name, weight.bfloat16()) for name, weight in weights), engine, version)


@fails(contracts.WeightSyncContract, "test_later_pushes_arrive")
class SharesOnce(Colocated):
    first = None

    def push(self, weights, engine, version):
        weights = list(weights)
        self.first = self.first or weights
        super().push(self.first, engine, version)


@fails(contracts.WeightSyncContract, "test_the_version_arrives")
class DropsTheVersion(Colocated):
    def push(self, weights, engine, version):
        super().push(weights, engine, 0)


@fails(contracts.WeightSyncContract, "test_the_weights_are_read_to_the_end_and_left_unchanged")
class ReadsNothing(Colocated):
    def push(self, weights, engine, version):
        pass


@fails(contracts.WeightSyncContract, "test_an_unknown_weight_is_an_error")
class SkipsUnknownNames(Colocated):
    def push(self, weights, engine, version):
        super().push(((name, weight) for name, weight in weights if name.startswith("model.")), engine, version)


@fails(contracts.DialectContract, "test_exactly_the_replies_are_trained")
class MasksByPadId(ChatMl):
    def encode(self, tokenizer, conversation):
        [sample] = super().encode(tokenizer, conversation)
        return [Sample(sample.ids, sample.trained & (sample.ids != tokenizer.pad_token_id))]


@fails(contracts.DialectContract, "test_training_starts_where_sampling_would")
class TrainsTheHeader(ChatMl):
    def encode(self, tokenizer, conversation):
        [sample] = super().encode(tokenizer, conversation)
        return [Sample(sample.ids, sample.trained | np.roll(sample.trained, -1))]


@fails(contracts.DialectContract, "test_ids_are_the_templates")
class LetsTheTokenizerAddBos(ChatMl):
    def encode(self, tokenizer, conversation):
        [sample] = super().encode(tokenizer, conversation)
        ids = tokenizer.encode(tokenizer.apply_chat_template(conversation.messages, tokenize=False))
        return [Sample(np.array(ids, np.int32), np.resize(sample.trained, len(ids)))]


@fails(contracts.DialectContract, "test_a_quoted_conversation_stays_text")
class TokenisesQuotedDelimiters(ChatMl):
    def encode(self, tokenizer, conversation):
        ids = np.array(tokenizer.apply_chat_template(conversation.messages, return_dict=False), np.int32)
        return [Sample(ids, np.arange(len(ids)) > np.flatnonzero(ids == 1)[-1] + len("assistant\n"))]


@fails(contracts.DialectContract, "test_a_reply_can_be_left_out")
@fails(contracts.DialectContract, "test_last_turn_only")
class TrainsEveryReply(ChatMl):
    def encode(self, tokenizer, conversation):
        messages = [message | {"learn": None} for message in conversation.messages]
        return ChatMl().encode(tokenizer, replace(conversation, messages=messages))


@fails(contracts.DialectContract, "test_it_recognises_its_template_and_no_other")
class JudgesByVocabulary(ChatMl):
    def recognises(self, tokenizer):
        return "<|im_end|>" in tokenizer.get_vocab()


@fails(contracts.DialectContract, "test_sampling_stops_at_the_end_of_a_reply_and_not_before")
class StopsOnlyAtEos(ChatMl):
    def closing_ids(self, tokenizer):
        return [tokenizer.eos_token_id]


@fails(contracts.LossContract, "test_on_policy_a_token_moves_the_way_of_its_advantage")
class Ascends(Ppo):
    def terms(self, steps):
        return -super().terms(steps)


@fails(contracts.LossContract, "test_a_zero_advantage_has_no_loss")
class AddsItsOwnPenalty(Ppo):
    def terms(self, steps):
        return super().terms(steps) + steps.log_ratio**2


@fails(contracts.LossContract, "test_it_is_finite_far_off_policy")
class Overflows(Ppo):
    def terms(self, steps):
        return -steps.advantages * (steps.logp - steps.old_logp).exp()


@fails(contracts.LossContract, "test_a_sample_ignores_its_micro_batch")
@fails(contracts.LossContract, "test_masked_steps_are_ignored")
class NormalisesOverTheMicroBatch(Ppo):
    def terms(self, steps):
        return super().terms(steps) / steps.advantages.abs().mean()


@fails(contracts.RewardContract, "test_the_good_reply_wins_in_either_order")
class AcceptsAnyBox(Math):
    def score(self, replies):
        return [float("\\boxed" in reply.text) for reply in replies]


@fails(contracts.RewardContract, "test_nonsense_is_scored_and_loses")
class FailsWithoutAnAnswer(Math):
    def score(self, replies):
        return super().score(replies) if "\\boxed" in replies[0].text else [float("nan")]


@pytest.mark.parametrize(("suite", "check", "settings"), FAULTS)
def test_the_suite_rejects(suite, check, settings, tmp_path):
    tests = type("Tests", (suite,), {"folder": tmp_path, **settings})()
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        getattr(tests, check)()


def test_a_failed_check_shows_its_values():
    tests = type("Tests", (contracts.DialectContract,), {"component": StopsOnlyAtEos})()
    with pytest.raises(AssertionError, match=r"assert 2 in \{0\}"):
        tests.test_sampling_stops_at_the_end_of_a_reply_and_not_before()
