"""Contract suites. Inherit one in a class named `Test...`, set `component`, and pytest checks that component."""

import pkgutil

import pytest

# pytest explains a failed assert only in modules that it was told of before their import.
pytest.register_assert_rewrite(*(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")))

from relax_core.testing.contracts.bridge import BridgeContract  # noqa: E402
from relax_core.testing.contracts.dialect import DialectContract  # noqa: E402
from relax_core.testing.contracts.engine import EngineContract  # noqa: E402
from relax_core.testing.contracts.estimator import EstimatorContract  # noqa: E402
from relax_core.testing.contracts.loss import LossContract  # noqa: E402
from relax_core.testing.contracts.reward import RewardContract  # noqa: E402
from relax_core.testing.contracts.weight_sync import WeightSyncContract  # noqa: E402

__all__ = [
    "BridgeContract",
    "DialectContract",
    "EngineContract",
    "EstimatorContract",
    "LossContract",
    "RewardContract",
    "WeightSyncContract",
]
