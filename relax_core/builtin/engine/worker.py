"""The engine's thread: it takes requests, advances the scheduler, and stands still while weights change."""

import threading
from collections import abc
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from relax_core import RunError
from relax_core.builtin.engine.sequence import Sequence
from relax_core.interfaces.bridge import LanguageModel
from relax_core.interfaces.engine import Completion, Engine, Request


class Scheduler(Protocol):
    def add(self, sequences: list[Sequence]) -> None: ...

    def advance(self, version: int) -> list[Sequence]:
        """Sample a few more tokens, and return the sequences that finished."""

    def weights_moved(self) -> None:
        """The parameters now lie at other addresses. Called at least once before the first sequence is added."""


class EmbeddedEngine(Engine):
    def __init__(
        self, model: LanguageModel, scheduler: Scheduler, device: torch.device, max_length: int, vocab_size: int
    ) -> None:
        self._parameters = dict(model.network.named_parameters())
        self._scheduler, self._device = scheduler, device
        self._max_length, self._vocab_size = max_length, vocab_size
        self._version = 0
        self._shares = False
        self._placed = False  # whether the scheduler knows where the weights lie
        # The condition guards the fields below it.
        self._changed = threading.Condition()
        self._arrived: list[Sequence] = []
        self._unfinished: set[Sequence] = set()
        self._pauses = 0
        self._advancing = False
        self._ended: BaseException | None = None
        self._wait_for_device()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: abc.Sequence[Request]) -> list[Future[Completion]]:
        for request in requests:
            prompt = request.prompt
            if not (len(prompt) and 0 < request.max_tokens <= self._max_length - len(prompt)):
                raise ValueError(f"A request needs a prompt and a reply, of at most {self._max_length} tokens in all.")
            if prompt.min() < 0 or prompt.max() >= self._vocab_size:
                raise ValueError(f"A prompt has an id outside the model's {self._vocab_size} tokens.")
        sequences = [Sequence(request) for request in requests]
        with self._changed:
            if self._ended:
                raise self._ended
            if not self._placed:
                self._weights_moved()
            self._arrived += sequences
            self._unfinished.update(sequences)
            self._changed.notify_all()
        return [sequence.future for sequence in sequences]

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._changed:
            self._pauses += 1
            self._changed.wait_for(lambda: not self._advancing)
        try:
            yield
            self._wait_for_device()
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        # Tensors that a caller lent are written to only by an update that shares again.
        moves = share != self._shares
        missing = dict(self._parameters)
        for name, tensor in weights:
            parameter = missing.pop(name, None)
            if parameter is None or parameter.shape != tensor.shape:
                raise ValueError(f"The engine's model has no weight {name} of shape {tuple(tensor.shape)}.")
            if moves:
                parameter.data = tensor.detach().to(parameter, copy=not share).contiguous()
            elif parameter.data_ptr() != tensor.data_ptr():
                parameter.copy_(tensor)
        if moves:
            self._shares = share
            self._weights_moved()
        if missing:
            raise ValueError(f"The update lacks {len(missing)} weights, such as {next(iter(missing))}.")
        self._version = version

    def census(self) -> tuple[int, int]:
        return int(self._ended is None), 1

    def close(self) -> None:
        with self._changed:
            self._ended = self._ended or RunError("The engine was closed.")
            self._changed.notify_all()
        self._thread.join()

    def _weights_moved(self) -> None:
        self._scheduler.weights_moved()
        self._placed = True

    def _wait_for_device(self) -> None:
        """The engine has a stream of its own, which would not wait for the caller's writes."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _run(self) -> None:
        try:
            on_gpu = self._device.type == "cuda"
            if on_gpu:
                torch.cuda.set_device(self._device)
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
                while self._begin_turn():
                    self._end_turn(self._scheduler.advance(self._version))
        except BaseException as error:
            with self._changed:
                self._ended, self._advancing = error, False
                self._changed.notify_all()
        for sequence in self._unfinished:
            sequence.future.set_exception(self._ended)

    def _begin_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or (self._unfinished and not self._pauses))
            self._advancing = not self._ended
            self._scheduler.add(self._arrived)
            self._arrived = []
            return self._advancing

    def _end_turn(self, finished: list[Sequence]) -> None:
        with self._changed:
            self._advancing = False
            self._unfinished.difference_update(finished)
            self._changed.notify_all()
        for sequence in finished:
            sequence.future.set_result(sequence.completion())
