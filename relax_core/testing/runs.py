"""Reads a run's folder in a test."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics = self.lines("metrics.jsonl")

    def lines(self, name: str | Path) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def series(self, name: str) -> list[Any]:
        return [line[name] for line in self.metrics]

    def groups(self, step: int) -> list[dict[str, Any]]:
        return self.lines(f"rollouts/step-{step:06d}.jsonl")

    def replies(self, step: int) -> list[dict[str, Any]]:
        return [reply for group in self.groups(step) for reply in group["replies"]]

    def untimed(self) -> list[dict[str, Any]]:
        return [{name: value for name, value in line.items() if not name.startswith("time/")} for line in self.metrics]

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / "model" / "model.safetensors")
