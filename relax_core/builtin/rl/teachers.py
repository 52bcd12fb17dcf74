"""On-policy distillation: each row's teacher gives its log-probs of the tokens that the policy sampled."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from relax_core import RunError, UserError
from relax_core.data.prompts import Prompt
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.interfaces.engine import Query, Scorer
from relax_core.job import Job
from relax_core.served import ServedModel, TeacherSettings, read_served
from relax_core.trajectory import Trajectory

log = logging.getLogger(__name__)

EVERY_OTHER_SOURCE = None


class Teachers:
    """There may be none. `episode_length` is the most tokens that an agent's sample has."""

    def __init__(self, job: Job, prompts: Sequence[Prompt], episode_length: int = 0) -> None:
        self._settings = read_served(job, "teachers", TeacherSettings)
        self._routes = _routes(self._settings)
        self._rows: Counter[str] = Counter()
        self._lengths: dict[str, int] = {}
        for prompt in prompts if self._settings else ():
            if prompt.parts:
                raise UserError(f"{prompt.row.place} has media, but teachers read only text.")
            name = self._teacher_of(prompt.row)
            self._rows[name] += 1
            length = episode_length or len(prompt.ids) + job.config.rollout.max_tokens
            self._lengths[name] = max(self._lengths.get(name, 0), length)
        if self._settings and job.uses_media:
            raise UserError("The agent's episodes may have media, but teachers read only text.")
        sources = {prompt.row.source for prompt in prompts}
        for source, name in self._routes.items() if job.ranks.is_first else ():
            # If it is misspelled, its rows have gone to the teacher of all others.
            if source and source not in sources:
                advice = suggest(source, filter(None, sources))
                log.warning("teachers.%s.sources: no row has the source %r. %s", name, source, advice)
        self._models = {name: ServedModel(job, self._settings[name], f"teachers.{name}") for name in sorted(self._rows)}
        for name, model in self._models.items():
            model.prepare(self._lengths[name])
            _require_same_vocabulary(job, model)
        self._scorers: dict[str, Scorer] = {}

    def summary(self) -> list[str]:
        return [
            f"teacher {name}: {each.model}, for {self._rows[name]} prompts" for name, each in self._settings.items()
        ]

    @contextmanager
    def started(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, model in self._models.items():
                with model.named():
                    scorer = model.engines.start_scorer(model.job, self._lengths[name])
                self._scorers[name] = stack.enter_context(closing(scorer))
            yield

    def submit(self, row: Row, trajectories: Sequence[Trajectory]) -> Callable[[], None]:
        """Start on the replies to one row. The function returned waits, and adds the answers to their trajectories."""
        if not (self._settings and trajectories):
            return lambda: None
        name = self._teacher_of(row)
        queries = [Query(s.ids, int(s.trained.argmax())) for trajectory in trajectories for s in trajectory.samples]
        answers = iter(self._scorers[name].score(queries))

        def teach() -> None:
            for trajectory in trajectories:
                for sample in trajectory.samples:
                    logp = next(answers).result().logprobs[sample.trained[sample.trained.argmax() :]]
                    if not np.isfinite(logp).all():
                        raise RunError(f"teachers.{name} gave log-probs that are not finite, for {row.place}.")
                    weight = np.full_like(logp, self._settings[name].weight)
                    sample.signals |= {"teacher_logp": logp, "teacher_weight": weight}
                logp = np.concatenate([sample.signals["teacher_logp"] for sample in trajectory.samples])
                trajectory.verdict.kl[name] = float((trajectory.completion.logprobs - logp).mean())

        return teach

    def _teacher_of(self, row: Row) -> str:
        if (name := self._routes.get(row.source, self._routes.get(EVERY_OTHER_SOURCE))) is None:
            reason = f"none lists {row.source!r:.80} under `sources`" if row.source else "it has no data_source"
            raise UserError(f"{row.place}: no teacher takes this row, as {reason}.")
        return name


def _routes(teachers: dict[str, TeacherSettings]) -> dict[str | None, str]:
    routes: dict[str | None, str] = {}
    for name, teacher in teachers.items():
        for source in [*teacher.sources] or (EVERY_OTHER_SOURCE,):
            if (other := routes.setdefault(source, name)) != name:
                clash = f"list {source!r} under `sources`" if teacher.sources else "have no `sources`"
                raise UserError(f"teachers.{other} and teachers.{name} both {clash}, but a row has one teacher.")
    return routes


def _require_same_vocabulary(job: Job, teacher: ServedModel) -> None:
    ours, theirs = (each.model.tokenizer.get_vocab() for each in (job, teacher.job))
    if differing := ours.items() ^ theirs.items():
        token = min(differing, key=lambda pair: pair[::-1])[0]
        raise UserError(
            f"{teacher.key}.model has another vocabulary than model.path: the token {token!r} is "
            f"{theirs.get(token, 'missing')} in the teacher's, and {ours.get(token, 'missing')} in the policy's."
        )
    if teacher.job.model.vocab_size < job.model.vocab_size:
        raise UserError(f"{teacher.key}.model predicts only {teacher.job.model.vocab_size} of the policy's tokens.")
