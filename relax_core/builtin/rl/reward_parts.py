"""Reads the `reward` section: which rewards score which rows, and with what weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from relax_core import UserError, option
from relax_core.config_parser import parse_options
from relax_core.data.rows import Row
from relax_core.errors import describe
from relax_core.interfaces.reward import Reward
from relax_core.job import Job

T = TypeVar("T")

# These follow "reward/" in metrics of their own.
RESERVED_NAMES = ("mean", "std", "failed")


@dataclass
class RewardSettings:
    parts: dict[str, Any] = option({}, "Several named rewards, in place of reward.name. Their weighted sum counts.")
    timeout: float = option(120.0, "Seconds that one call of a reward may take.", above=0)
    workers: int | None = option(None, "Scoring processes on each rank. Default: one a core, up to 8.", at_least=1)


@dataclass
class PartSettings:
    name: str = option("math", "A registered reward, or file.py:function.")
    weight: float = option(1.0, "Multiplies this reward in the sum.")
    sources: list[str] = option([], "Score only rows with one of these as data_source or rm_type. Default: all.")


class RewardParts:
    def __init__(self, job: Job, rows: Sequence[Row]) -> None:
        self._job = job
        self.rewards: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        self._sources: dict[str, list[str]] = {}
        self.settings, rest = _split(RewardSettings, job.config.reward, "reward")
        resolved = dataclasses.asdict(self.settings)
        if self.settings.parts and rest:
            raise UserError(f"Set reward.parts or reward.{next(iter(rest))}, not both.")
        for key, section in self.settings.parts.items():
            if not isinstance(section, Mapping):
                raise UserError(f"reward.parts.{key} is a section. Set reward.parts.{key}.name.")
            resolved["parts"][key] = self._add(key, {"name": key, **section}, f"reward.parts.{key}")
        name = str(rest.get("name", PartSettings.name))
        # As in slime, a row's rm_type replaces a single built-in reward, but not a function of the user's.
        self._default = None if self.settings.parts or ":" in name else name
        if not self.settings.parts:
            resolved |= self._add(name.rpartition(":")[2], rest, "reward")
        job.config.reward = resolved
        for row in rows:
            self._check(row)

    def of(self, row: Row) -> list[str]:
        """The names of the parts that score this row."""
        rm_type = row.metadata.get("rm_type")
        if self._default and rm_type:
            return [str(rm_type)]
        return [key for key, only in self._sources.items() if not only or row.source in only or rm_type in only]

    def _add(self, key: str, section: Mapping[str, Any], setting: str) -> dict[str, Any]:
        part, options = _split(PartSettings, section, setting)
        if key in RESERVED_NAMES:
            raise UserError(f"{setting}: the name {key!r} is taken by a metric. Choose another.")
        if part.name.endswith(".py"):
            raise UserError(f"{setting}.name: name the function too, as in {part.name}:score.")
        if ":" in part.name:
            reward = self._job.build("reward", "function", options | {"path": part.name}, key=setting)
        else:
            reward = self._job.build("reward", part.name, options, key=setting)
        self._load(key, reward, part.weight, f"{setting}.name")
        self._sources[key] = part.sources
        return dataclasses.asdict(part) | dataclasses.asdict(reward)

    def _load(self, key: str, reward: Reward, weight: float, setting: str) -> None:
        try:
            reward.load()
        except UserError as error:
            raise UserError(f"{setting}: {error}") from error
        except Exception as error:
            raise UserError(f"{setting}: the reward {key} does not load. {describe(error)}") from error
        self.rewards[key], self.weights[key] = reward, weight

    def _check(self, row: Row) -> None:
        if not (keys := self.of(row)):
            raise UserError(f"{row.place}: no reward lists this row's source, {row.source!r}, under `sources`.")
        for key in keys:
            if key not in self.rewards:
                setting = f"{row.place}: rm_type"
                self._load(key, self._job.build("reward", key, {}, key=setting), 1.0, setting)
            self.rewards[key].check(row)


def _split(schema: type[T], section: Mapping[str, Any], key: str) -> tuple[T, dict[str, Any]]:
    """The keys of `section` that `schema` has, parsed, and the rest."""
    own = {name: value for name, value in section.items() if name in schema.__annotations__}
    return parse_options(schema, own, key=key), {name: section[name] for name in section if name not in own}
