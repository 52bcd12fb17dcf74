"""The base of the weight-sync strategies for SGLang."""

from abc import abstractmethod
from dataclasses import dataclass

from relax_core.builtin.sglang.delivery import Delivery, Weights
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.errors import UserError
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.weight_sync import WeightSync


@dataclass
class ServerSync(WeightSync):
    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Sglang):
            raise UserError("This weight_sync.name needs engine.name=sglang.")
        self.check_servers(engines)

    def push(self, weights: Weights, engine: Engine, version: int) -> None:
        assert isinstance(engine, SglangEngine), "check() comes first"
        engine.publish(self.delivery, weights, version)

    def check_servers(self, engines: Sglang) -> None:
        """Raise UserError if it cannot reach them."""

    @abstractmethod
    def delivery(self, engine: SglangEngine) -> Delivery:
        """Every rank calls this, at an engine's first update."""
