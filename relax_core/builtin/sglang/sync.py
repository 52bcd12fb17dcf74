"""The base of the weight-sync strategies for SGLang."""

from abc import abstractmethod
from dataclasses import dataclass

from relax_core.builtin.sglang.delivery import Delivery, Weights
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.errors import UserError
from relax_core.interfaces.bridge import read_model_config
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.weight_sync import WeightSync
from relax_core.job import Job


@dataclass
class ServerSync(WeightSync):
    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Sglang):
            raise UserError("This weight_sync.name needs engine.name=sglang.")
        _require_updatable(engines.job)
        self.check_servers(engines)

    def push(self, weights: Weights, engine: Engine, version: int) -> None:
        assert isinstance(engine, SglangEngine), "check() comes first"
        engine.publish(self.delivery, weights, version)

    def check_servers(self, engines: Sglang) -> None:
        """Raise UserError if it cannot reach them."""

    @abstractmethod
    def delivery(self, engine: SglangEngine) -> Delivery:
        """Every rank calls this, at an engine's first update."""


def _require_updatable(job: Job) -> None:
    config = read_model_config(job.model_path)
    # The routers of such a model fold their scale into a norm at their first token, and never read it again.
    if (config.get("text_config") or config).get("enable_moe_block") and not job.config.model.lora.rank:
        raise UserError("SGLang cannot update the routers of model.path. Set model.lora.rank, or engine.name=embedded.")
