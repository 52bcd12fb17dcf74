"""Builds the component under test in the way that a run does."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from relax_core.hookspecs import Component
from relax_core.job import Job
from relax_core.registry import Entry
from relax_core.testing.tiny import tiny_job


class Contract:
    kind: ClassVar[str]

    # A registered name, or a class, which need not be installed.
    component: str | type

    # What the component's config section would hold besides the name.
    options: Mapping[str, Any] = {}

    @cached_property
    def subject(self) -> Any:
        """The component, built anew for each test."""
        return self.job_on(Path()).component(self.kind)

    def job_on(self, checkpoint: Path) -> Job:
        """A job whose config chooses the component."""
        job, name = tiny_job(checkpoint), self.component
        if isinstance(name, type):
            unlisted = Component(name.__qualname__, name, "Under test")
            job.registry.entries[self.kind].append(Entry(unlisted, name.__module__))
            name = unlisted.name
        setattr(job.config, self.kind, {"name": name, **self.options})
        return job
