"""The command line of a server. A launcher unpickles this on the server's machine, so it imports little."""

import json
import os
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from relax_core.rank_processes import sockets_on
from relax_core.serving.process import Program, free_port

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
# SGLang's own Python imports the loaders from here, and needs no Relax.
LOADER_FOLDER = Path(__file__).with_name("loaders")
MEMORY_LOADER, DELTA_LOADER = "relax_loaders.from_memory", "relax_loaders.from_deltas"


@dataclass(frozen=True)
class SglangProgram(Program):
    command: list[str]
    role: str  # "prefill", "decode", or empty for a server that does both
    key: str = field(repr=False)

    def invocation(self, host: str, port: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        command = [*self.command, "--custom-weight-loader", MEMORY_LOADER, DELTA_LOADER]
        if self.role:
            command += ["--disaggregation-mode", self.role, "--disaggregation-bootstrap-port", str(free_port(host))]
        # Keys go by the environment or a private file, since every user of a machine can read a command line.
        if not ip_address(host).is_loopback:
            (folder / "key.yaml").write_text(json.dumps({"api-key": self.key}))
            command += ["--config", str(folder / "key.yaml")]
        environment = {
            KEY_VARIABLE: self.key,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(LOADER_FOLDER), os.environ.get("PYTHONPATH")])),
            "SGLANG_ENABLE_DISAGG_SAMPLING_MASK": "1",
            # Without these, a server's own workers listen on every interface.
            "SGLANG_HOST_IP": host,
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
        }
        if ip_address(host).is_loopback:  # In a cluster, the launcher or the user has chosen the interfaces.
            environment |= sockets_on(host)
        return [*command, "--host", host, "--port", str(port)], environment
