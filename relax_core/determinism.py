"""What a run needs, beyond its keyed sampling and data order, to repeat exactly."""

import os
import random

import numpy as np
import torch


def choose_gpu_kernels(*, repeatable: bool) -> None:
    """For the whole process. A kernel with no repeatable form raises an error that names it."""
    if repeatable:
        # cuBLAS otherwise picks kernels by the workspace that other streams leave it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if repeatable != torch.are_deterministic_algorithms_enabled():
        # This also keeps the compiler from choosing kernels by timing them.
        torch.use_deterministic_algorithms(repeatable)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Make the global generators, which a plugin may use, a function of the step. They then need no saving."""
    number = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
