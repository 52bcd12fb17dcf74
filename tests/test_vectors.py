"""Reference vectors from other projects' own code, run through the registered components."""

import json
import os
from pathlib import Path

import pytest
import torch

from relax_core.builtin.rl.objectives import CriticUpdate
from relax_core.config_parser import parse_options
from relax_core.interfaces.estimator import Outcomes
from relax_core.interfaces.loss import AGGREGATIONS, KL_ESTIMATORS, ImportanceWeights, PolicySteps, log_ratio
from relax_core.registry import Registry
from relax_core.samples import Batch

FOLDER = Path(os.environ.get("RELAX_VECTORS") or Path(__file__).with_name("vectors"))
REGISTRY = Registry()


def cases(file, kinds):
    found = [case for case in json.loads((FOLDER / file).read_text()) if case["kind"] in kinds]
    return [pytest.param(case, id=case["name"]) for case in found]


def tensors(arrays):
    converted = {name: torch.tensor(values, dtype=torch.float64) for name, values in arrays.items()}
    return converted | {name: converted[name].bool() for name in converted.keys() & {"mask"}}


def build(kind, name, params):
    return parse_options(REGISTRY.load(kind, name), params)


def assert_matches(results, case):
    for name, expected in tensors(case["expected"]).items():
        torch.testing.assert_close(results[name], expected, rtol=1e-6, atol=1e-9, msg=lambda text, n=name: n + text)


@pytest.mark.parametrize("case", cases("advantages.json", REGISTRY.names("estimator")))
def test_advantages(case):
    inputs, params = tensors(case["inputs"]), dict(case["params"])
    assert params.pop("whiten_eps", 1e-8) == 1e-8
    weights = dict(enumerate(params.pop("weights", [])))
    rewards = inputs["rewards"] if "rewards" in inputs else inputs["token_rewards"].sum(-1)
    parts = dict(enumerate(rewards.T)) if weights else {}
    outcomes = Outcomes(
        rewards=sum(weights[k] * parts[k] for k in parts) if parts else rewards,
        groups=inputs.get("group_ids", torch.arange(len(rewards))).long(),
        mask=inputs.get("mask", torch.ones(len(rewards), 1, dtype=torch.bool)),
        step_rewards=inputs.get("token_rewards"),
        parts=parts,
        weights=weights,
        values=inputs.get("values"),
    )
    estimate = build("estimator", case["kind"], params).estimate(outcomes)
    results = vars(estimate)
    if outcomes.values is not None:
        results = results | {"raw_advantages": (estimate.returns - outcomes.values) * outcomes.mask}
    assert_matches(results, case)


def policy_terms(case, inputs, params):
    steps = PolicySteps(inputs["logp"], inputs["old_logp"], inputs["advantages"], inputs["mask"])
    return build("loss", case["kind"], params).terms(steps) * inputs.get("weights", 1)


def value_terms(case, inputs, params):
    batch = Batch(inputs["mask"], {"old_value": inputs["old_values"], "return": inputs["returns"]})
    return CriticUpdate(build("loss", "ppo", {}), params["clip"]).terms({"value": inputs["values"]}, batch)[0]


def kl_terms(case, inputs, params):
    return KL_ESTIMATORS[params["estimator"]](log_ratio(inputs["logp"], inputs["ref_logp"], inputs["mask"]))


TERMS = dict.fromkeys(REGISTRY.names("loss"), policy_terms) | {
    "value": value_terms,
    "kl": kl_terms,
    "aggregate": lambda case, inputs, params: inputs["per_token"],
}


@pytest.mark.parametrize("case", cases("losses.json", TERMS))
def test_losses(case):
    inputs, params = tensors(case["inputs"]), dict(case["params"])
    aggregation, mask = AGGREGATIONS[params.pop("agg")], inputs["mask"]
    (gradient_name,) = (name for name in case["expected"] if name.startswith("grad_"))
    variable = inputs[gradient_name.removeprefix("grad_")].requires_grad_()
    terms = TERMS[case["kind"]](case, inputs, params)
    loss = aggregation.total(terms, mask) / sum(map(aggregation.sample_count, mask.sum(-1).tolist()))
    assert_matches({"loss": loss, "per_token": terms, gradient_name: torch.autograd.grad(loss, variable)[0]}, case)


@pytest.mark.parametrize("case", cases("losses.json", ["is_weights"]))
def test_importance_weights(case):
    inputs, importance = tensors(case["inputs"]), parse_options(ImportanceWeights, case["params"])
    assert_matches({"weights": importance.weights(inputs["old_logp"], inputs["rollout_logp"], inputs["mask"])}, case)


@pytest.mark.parametrize("case", cases("losses.json", ["dpo"]))
def test_dpo(case):
    inputs = tensors(case["inputs"])
    chosen, rejected = inputs["chosen_logp"].requires_grad_(), inputs["rejected_logp"].requires_grad_()
    sides = {"logp": (chosen, rejected), "reference/logp": (inputs["ref_chosen_logp"], inputs["ref_rejected_logp"])}
    outputs = {name: torch.stack(pair, 1).view(-1, 1) for name, pair in sides.items()}
    sums = build("task", "dpo", case["params"]).sums(outputs, Batch(torch.ones(2 * len(chosen), 1, dtype=bool), {}))
    loss = sums["loss"] / sums["count"]
    gradients = zip(
        ["grad_chosen_logp", "grad_rejected_logp"], torch.autograd.grad(loss, [chosen, rejected]), strict=True
    )
    assert_matches({"loss": loss, **dict(gradients)}, case)


def test_no_kind_of_case_is_left_out():
    files = ("advantages.json", "losses.json")
    kinds = {case["kind"] for file in files for case in json.loads((FOLDER / file).read_text())}
    assert kinds <= {*REGISTRY.names("estimator"), *TERMS, "is_weights", "dpo"}
