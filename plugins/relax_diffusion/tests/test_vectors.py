"""Reference vectors from other projects' own code."""

import json
import os
from pathlib import Path

import pytest
import torch
from relax_diffusion.flow import TRANSITIONS, clipped_terms, noised
from relax_diffusion.flow_grpo import FlowGrpo
from relax_diffusion.nft import Nft
from relax_diffusion.replay import Rows

FOLDER = Path(os.environ.get("RELAX_VECTORS") or Path(__file__).parents[3] / "tests" / "vectors")


def transition_of(params, given):
    return TRANSITIONS[params["type"]](given["sigmas"], given["step"].long(), params["noise_level"])


def flow_step(params, given):
    transition = transition_of(params, given)
    mean = transition.mean(given["x"], given["v"])
    logp = transition.logp(mean, given["x_next"])
    return logp.sum(), {
        "mean": mean,
        "std": transition.std,
        "sample": transition.sample(mean, given["noise"]),
        "logp": logp,
    }


def flow_grpo(params, given):
    loss = clipped_terms(given["logp"], given["old_logp"], given["advantages"], **params).mean()
    return loss, {"loss": loss}


def flow_grpo_from_velocity(params, given):
    task = FlowGrpo(transition=params.pop("type"), **params)
    signals = given | {
        "step": given["step"].long(),
        "advantage": given["advantages"],
        "sampler_logp": given["old_logp"],
    }
    loss = task.terms({"velocity": given["v"]}, Rows(given["x"], None, [], signals))["loss"].mean()
    return loss, {"loss": loss}


def flow_kl(params, given):
    transition = transition_of(params, given)
    kl = transition.kl(transition.mean(given["x"], given["v"]), transition.mean(given["x"], given["v_ref"]))
    return kl.sum(), {"kl": kl}


def nft(params, given):
    assert params.pop("weight_floor") == 1e-5
    signals = {"data": given["x0"], "old_velocity": given["v_old"], "advantage": given["advantages"]}
    rows = Rows(noised(given["x0"], given["noise"], given["t"]), given["t"], [], signals)
    loss = Nft(**params).terms({"velocity": given["v"], "reference/velocity": given["v_ref"]}, rows)["loss"].mean()
    return loss, {"loss": loss}


KINDS = {run.__name__: run for run in (flow_step, flow_grpo, flow_grpo_from_velocity, flow_kl, nft)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("case", json.loads((FOLDER / "flow.json").read_text()), ids=lambda case: case["name"])
def test_flow(case, dtype):
    given = {name: torch.tensor(values, dtype=dtype) for name, values in case["inputs"].items()}
    variable = "v" if "v" in given else "logp"
    given[variable].requires_grad_()
    total, results = KINDS[case["kind"]](dict(case["params"]), given)
    (results[f"grad_{variable}"],) = torch.autograd.grad(total, given[variable])
    rtol, atol = (1e-6, 1e-9) if dtype == torch.float64 else (1e-4, 1e-3 if "weight_floor" in case["name"] else 1e-5)
    for name, expected in case["expected"].items():
        torch.testing.assert_close(results[name], torch.tensor(expected, dtype=dtype), rtol=rtol, atol=atol)
