"""The ways of calling a reward function: ours, verl's and TRL's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from relax_core.interfaces.reward import Limits, Reply, Score


class Call:
    """One call of a function: the replies it is about, and the numbers it logs for each."""

    def __init__(self, replies: Sequence[Reply], limits: Limits) -> None:
        self.replies, self.limits = replies, limits
        self.reply, self.row = replies[0], replies[0].row
        self._logged: list[dict[str, Any]] = [{} for _ in replies]

    def log_each(self, column: str, values: Sequence[Any]) -> None:
        for logged, value in zip(self._logged, values, strict=False):
            logged[column] = value

    def log_all(self, name: str, value: Any) -> None:
        self.log_each(name, [value] * len(self.replies))

    def scores(self, returned: Any) -> list[Score]:
        """What a batched function returned or raised, as a score for each reply."""
        if isinstance(returned, Exception):
            raise returned
        if (
            not hasattr(returned, "__len__")
            or isinstance(returned, str | Mapping)
            or len(returned) != len(self.replies)
        ):
            raise ValueError(f"it gave {returned!r:.80}, not a list of {len(self.replies)} scores")
        return [
            {**logged, **(score if isinstance(score, Mapping) else {"score": score})}
            for score, logged in zip(returned, self._logged, strict=True)
        ]


@dataclass(frozen=True)
class Convention:
    arguments: Mapping[str, Callable[[Call], Any]]
    marks: tuple[str, ...] = ()  # A function with one of these parameters follows this convention.
    label: str | None = None  # the parameter that gets the row's label
    batched: bool = False  # A call gets a whole group, and each of the row's columns as a list.

    def fill(self, call: Call) -> dict[str, Any]:
        """All that a function could ask for."""
        columns = call.row.columns if self.batched else {}
        lists = {name: [reply.row.columns[name] for reply in call.replies] for name in columns}
        return lists | {name: read(call) for name, read in self.arguments.items()}


def _completion(reply: Reply) -> Any:
    return reply.text if isinstance(reply.row.prompt, str) else [{"role": "assistant", "content": reply.text}]


RELAX = Convention(
    {
        "prompt": lambda call: call.row.prompt,
        "response": lambda call: call.reply.text,
        "response_ids": lambda call: call.reply.ids,
        "label": lambda call: call.row.label,
        "metadata": lambda call: call.row.metadata,
    },
    label="label",
)

IMAGES = Convention(
    {"image": lambda call: call.reply.image}
    | {name: RELAX.arguments[name] for name in ("prompt", "label", "metadata")},
    label="label",
)

VERL = Convention(
    {
        "data_source": lambda call: call.row.source,
        "solution_str": lambda call: call.reply.text,
        "ground_truth": lambda call: call.row.label,
        "extra_info": lambda call: call.row.metadata.get("extra_info") or {},
    },
    marks=("solution_str",),
    label="ground_truth",
)

TRL = Convention(
    {
        "prompts": lambda call: [reply.row.prompt for reply in call.replies],
        "completions": lambda call: [_completion(reply) for reply in call.replies],
        "completion_ids": lambda call: [reply.ids for reply in call.replies],
        # TRL counts finished steps, so its first batch is scored at 0.
        "trainer_state": lambda call: SimpleNamespace(
            global_step=max(call.reply.step - 1, 0), max_steps=call.limits.steps
        ),
        "log_extra": lambda call: call.log_each,
        "log_metric": lambda call: call.log_all,
    },
    marks=("prompts", "completions", "completion_ids"),
    batched=True,
)


def recognise(parameters: Collection[str]) -> Convention:
    return next((convention for convention in (TRL, VERL) if set(convention.marks) & set(parameters)), RELAX)
