"""What a run needs, beyond its keyed sampling and data order, to repeat exactly."""

import random

import numpy as np
import torch


def seed_step(seed: int, step: int, rank: int) -> None:
    """Make the global generators, which a plugin may use, a function of the step. They then need no saving."""
    number = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
