"""Reads the `reward` section: which rewards score which rows, and with what weights."""

import dataclasses
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from relax_core import UserError
from relax_core.config import PartSettings, RewardSettings
from relax_core.config_parser import parse_options
from relax_core.data.rows import Row
from relax_core.errors import describe, suggest
from relax_core.interfaces.agent import ENVIRONMENT_PART
from relax_core.interfaces.reward import Limits, ModelReward, Resource, Reward
from relax_core.job import Job

# These follow "reward/" in metrics of their own.
RESERVED_NAMES = ("mean", "std", "failed", "source")
FUNCTION = "function"  # the registered reward that file.py:function is short for


class RewardParts:
    def __init__(self, job: Job, rows: Sequence[Row]) -> None:
        self._job = job
        self.rewards: dict[str, Reward] = {}
        self.recipes: dict[str, bytes] = {}  # each reward, pickled before `load` built what may not pickle
        self.resources: dict[str, Resource] = {}
        self.weights: dict[str, float] = {}
        self._sources: dict[str, list[str]] = {}
        self.settings, single = _split(RewardSettings, job.config.reward, "reward")
        resolved = dataclasses.asdict(self.settings)
        if self.settings.parts and single:
            raise UserError(f"Set reward.parts or reward.{next(iter(single))}, not both.")
        for key, section in self.settings.parts.items():
            if not isinstance(section, Mapping | None):
                raise UserError(f"reward.parts.{key} is a section. Set reward.parts.{key}.name.")
            resolved["parts"][key] = self._add(key, {"name": key, **(section or {})}, f"reward.parts.{key}")
        name = str(single.get("name", PartSettings.name))
        # As in slime, a row's rm_type replaces a single built-in reward, but not a function of the user's.
        self._rows_choose = not (self.settings.parts or ":" in name or name == FUNCTION)
        # With teachers or an agent there is no default reward.
        if not self.settings.parts and (single or not (job.config.teachers or job.config.agent)):
            resolved |= self._add(name.rpartition(":")[2], single, "reward")
        self._rows_choose &= bool(self.rewards) and not self.resources
        if job.config.agent:
            if ENVIRONMENT_PART in self.rewards:
                raise UserError(f"reward: the name {ENVIRONMENT_PART!r} is taken by the episodes' own reward.")
            self.weights[ENVIRONMENT_PART] = 1.0
        if not self.weights and job.config.filter:
            raise UserError("filter.name compares rewards, but this run has only teachers. Set reward.name.")
        if job.config.judges and not (self.settings.parts or single):
            raise UserError("judges is set, but no reward asks one. Set reward.name=judge, or reward.parts.")
        job.config.reward = resolved
        for row in rows if self.rewards else ():
            self._check(row)

    def of(self, row: Row) -> list[str]:
        """The names of the parts that score this row."""
        rm_type = row.metadata.get("rm_type")
        if self._rows_choose and rm_type:
            return [str(rm_type)]
        return [key for key, only in self._sources.items() if not only or row.source in only or rm_type in only]

    def only_penalties(self, keys: Iterable[str]) -> bool:
        return all(self.rewards[key].is_penalty for key in keys)

    def _add(self, key: str, section: Mapping[str, Any], setting: str) -> dict[str, Any]:
        """Load a part, and return its section with the defaults filled in."""
        part, options = _split(PartSettings, section, setting)
        if key in RESERVED_NAMES:
            raise UserError(f"{setting}: the name {key!r} is taken by a metric. Choose another.")
        if part.name.endswith(".py"):
            raise UserError(f"{setting}.name: name the function too, as in {part.name}:score.")
        if ":" in part.name:
            reward = self._job.build("reward", FUNCTION, options | {"path": part.name}, key=setting)
        else:
            reward = self._job.build("reward", part.name, options, key=setting)
            options = dataclasses.asdict(reward)
        self._load(key, reward, part.weight, setting if isinstance(reward, ModelReward) else f"{setting}.name")
        self._sources[key] = part.sources
        return dataclasses.asdict(part) | options

    def _add_rm_type(self, name: str, place: str) -> None:
        """Data may pick a registered reward, with its defaults. It can name no code and set no option."""
        known = [known for known in self._job.registry.names("reward") if known != FUNCTION]
        if name not in known:
            raise UserError(
                f"{place}: rm_type must be a registered reward, not {name!r:.80}. {suggest(name, known)} "
                "To score such rows another way, list the name under the `sources` of one of reward.parts."
            )
        try:
            reward = self._job.build("reward", name, {}, key="reward")
        except UserError as error:
            raise UserError(f"{place}: rm_type {name!r} must be set up in the config: {error}") from error
        self._load(name, reward, 1.0, f"{place}: rm_type {name!r}")

    def _load(self, key: str, reward: Reward, weight: float, setting: str) -> None:
        if (made := self._job.task.makes) not in reward.reads:
            raise UserError(
                f"{setting}: the reward {key} scores {' or '.join(reward.reads)}, but this task makes {made}."
            )
        try:
            reward.task_makes = made
            reward.limits = Limits(self.settings.timeout or reward.default_timeout, self._job.config.run.steps or 1)
            if isinstance(reward, ModelReward):
                reward.prepare(self._job, self.resources)
            else:
                self.recipes[key] = pickle.dumps(reward)
                reward.load()
        except UserError as error:
            raise UserError(f"{setting}: {error}") from error
        except Exception as error:
            raise UserError(f"{setting}: the reward {key} does not load. {describe(error)}") from error
        self.rewards[key], self.weights[key] = reward, weight

    def _check(self, row: Row) -> None:
        keys = self.of(row)
        for key in keys:
            if key not in self.rewards:
                self._add_rm_type(key, row.place)
            self.rewards[key].check(row)
        if self._job.config.agent:
            return  # Its environment may score the row.
        if not keys or (self.only_penalties(keys) and not self.only_penalties(self._sources)):
            names = " or ".join(repr(name) for name in (row.source, row.metadata.get("rm_type")) if name)
            reason = f"no part lists {names} under `sources`" if names else "it has no data_source or rm_type"
            raise UserError(f"{row.place}: no reward scores this row, as {reason}.")


def _split[T](schema: type[T], section: Mapping[str, Any], key: str) -> tuple[T, dict[str, Any]]:
    """The keys of `section` that `schema` has, parsed, and the rest."""
    own = {name: value for name, value in section.items() if name in schema.__annotations__}
    return parse_options(schema, own, key=key), {name: section[name] for name in section if name not in own}
