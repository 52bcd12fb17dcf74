"""A model that a run serves beside its policy, such as a judge or a teacher."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from relax_core.config_parser import parse_options
from relax_core.errors import UserError
from relax_core.interfaces.engine import EngineFactory
from relax_core.job import Job
from relax_core.options import option

EMBEDDED = "embedded"


@dataclass
class ServedSettings:
    model: str = option("???", "A checkpoint folder, or a model's name on the hub or at the engine's URL.")
    gpus: int | None = option(None, "Its budget, which is divided into servers of engine.gpus_each.", at_least=1)
    engine: dict[str, Any] = option({}, "As the section engine. Default: embedded.")


@dataclass
class TeacherSettings(ServedSettings):
    sources: list[str] = option([], "It teaches rows with one of these as data_source. Default: all other rows.")
    weight: float = option(1.0, "Multiplies the reverse KL of each token, which is taken off its advantage.", above=0)


def read_served[S: ServedSettings](job: Job, section: str, schema: type[S]) -> dict[str, S]:
    """The models in a section of the config, by name. Their defaults are written back."""
    written, found = getattr(job.config, section), {}
    for name, options in written.items():
        if not isinstance(options, Mapping):
            raise UserError(f"{section}.{name} is a section. Set {section}.NAME.model, with a name of your choice.")
        found[str(name)] = parse_options(schema, options, key=f"{section}.{name}")
    setattr(job.config, section, {name: dataclasses.asdict(settings) for name, settings in found.items()})
    return found


class ServedModel:
    """Its job, and the factory of its engines. Building one opens no file."""

    def __init__(self, job: Job, settings: ServedSettings, key: str) -> None:
        self.key = key
        self.job = job.for_model(settings.model, f"{key}.engine")
        options = dict(settings.engine)
        name = str(options.pop("name", None) or EMBEDDED)
        self.is_embedded = name == EMBEDDED
        self.engines: EngineFactory = job.build("engine", name, options, key=self.job.engine_key)
        if settings.gpus:
            options |= self._divided(settings.gpus, name, options)
            self.engines = job.build("engine", name, options, key=self.job.engine_key)

    def prepare(self, max_length: int) -> None:
        """Check the checkpoint and the engine, and add its servers to what the launcher must place."""
        with self.named():
            if max_length > (context := self.job.model.context_length or max_length):
                raise UserError(f"it must read {max_length} tokens, but its model's context is {context}.")
            self.engines.prepare(self.job)
            self.engines.check_length(max_length)

    @contextmanager
    def named(self) -> Iterator[None]:
        """Errors within the block name this model, where they would name the policy."""
        try:
            yield
        except UserError as error:
            message = str(error).replace("model.path", f"{self.key}.model")
            raise UserError(message if self.key in message else f"{self.key}: {message}") from error

    def _divided(self, gpus: int, engine: str, options: Mapping[str, Any]) -> dict[str, int]:
        if not hasattr(self.engines, "gpus_each"):
            raise UserError(f"{self.key}.gpus: the engine {engine} starts no servers, so it takes no budget.")
        each = self.engines.gpus_each or 1
        if gpus % each:
            raise UserError(f"{self.key}.gpus is {gpus}, which does not divide into servers of {each} GPUs.")
        if "servers" in options:
            raise UserError(f"Set {self.key}.gpus or {self.key}.engine.servers, not both.")
        return {"servers": gpus // each, "gpus_each": each}
