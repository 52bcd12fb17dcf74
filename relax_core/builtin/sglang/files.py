"""Weight sync through a checkpoint folder."""

from dataclasses import dataclass

from relax_core import UserError, option
from relax_core.builtin.sglang.delivery import Delivery
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.builtin.sglang.folders import Folders
from relax_core.builtin.sglang.sync import ServerSync


@dataclass
class Files(ServerSync):
    dir: str | None = option(None, "A folder that the servers see under the same path. Default: the temporary one.")

    def check_servers(self, engines: Sglang) -> None:
        if (engines.is_remote or engines.job.launcher.spans_machines) and not self.dir:
            raise UserError("weight_sync.dir is required: a folder that the trainer shares with the servers' machines.")

    def delivery(self, engine: SglangEngine) -> Delivery:
        return Folders(engine.layout, self.dir)
