"""Weight sync through a checkpoint folder."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from relax_core import UserError, option
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.weight_sync import WeightSync


@dataclass
class Files(WeightSync):
    dir: str | None = option(None, "A folder that the servers see under the same path. Default: the temporary one.")

    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Sglang):
            raise UserError("weight_sync.name=files needs engine.name=sglang.")
        if engines.is_remote and not self.dir:
            raise UserError("weight_sync.dir is required: a folder that this machine shares with engine.urls.")

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        assert isinstance(engine, SglangEngine), "check() comes first"
        engine.load_through_files(weights, version, self.dir)
