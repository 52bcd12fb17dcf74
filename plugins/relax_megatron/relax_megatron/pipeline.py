"""Takes every rank's micro-batches through Megatron's schedules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from relax_core.job import Job
from relax_core.modeling.forest import ROW_BLOCK
from relax_core.modeling.packing import MicroBatch, Packing
from relax_core.samples import Sample
from relax_megatron.layout import Groups, Settings
from relax_megatron.tokens import Tokens, padded

Outputs = dict[str, Tensor]
# What a replica runs while it only keeps step with others.
FILLER = Sample(np.zeros(3, np.int32), np.array([False, True, True]))


@dataclass(eq=False)
class Turn:
    """A micro-batch of the replica. `owner` is the rank there that gave it, or None for a filler."""

    owner: int | None
    micro_batch: MicroBatch
    tokens: Tokens


class Pipeline:
    def __init__(self, job: Job, layout: Settings, groups: Groups) -> None:
        self._job, self._layout, self._groups = job, layout, groups

    def rounds(self, micro_batches: Iterable[MicroBatch], packing: Packing) -> Iterator[list[Turn]]:
        """What the ranks of a replica have between them. A pipeline takes all at once, so that it fills only once."""
        layout, replica, remaining = self._layout, self._groups.replica, iter(micro_batches)
        # Replicas that share out experts wait for each other in every layer.
        in_step = self._job.ranks if layout.ep > 1 else replica
        while True:
            own = list(islice(remaining, 1 if layout.pp == 1 else None))
            given = [
                (owner, own[index] if owner == replica.rank else packing.of(samples))
                for owner, index, samples in replica.gather([(replica.rank, *x) for x in enumerate(_samples(own))])
            ]
            too_large = [micro_batch.tokens > packing.budget + ROW_BLOCK for _, micro_batch in given]
            if not (recomputes := [any(flags) for flags in zip_longest(*in_step.gather([too_large]))]):
                return
            recomputes += [False] * (-len(recomputes) % layout.pp if layout.interleave > 1 else 0)
            fillers = (
                [(None, packing.of([FILLER]))] * (len(recomputes) - len(given)) if recomputes[len(given) :] else []
            )
            yield [
                Turn(owner, batch, Tokens(batch, self._groups, recomputes=flag or layout.activation_checkpointing))
                for (owner, batch), flag in zip([*given, *fillers], recomputes, strict=True)
            ]

    def predict(self, stages: Sequence[nn.Module], turns: list[Turn]) -> dict[Turn, Outputs]:
        """The head's outputs at all of each micro-batch's rows. Only the last stage's ranks get any."""
        predicted = {}

        def keep(turn: Turn, outputs: Outputs) -> Tensor:
            predicted[turn] = self._joined(turn.tokens, outputs)
            return torch.zeros(())

        with torch.no_grad():
            self._run(stages, turns, keep)
        return predicted

    def train(self, stages: Sequence[nn.Module], turns: list[Turn], loss_of: Callable[[Turn, Outputs], Tensor]) -> None:
        """`loss_of` runs on one rank, so that what it logs counts once. The others get its gradient."""
        stage = self._groups.stage

        def surrogate(turn: Turn, outputs: Outputs) -> Tensor:
            joined = self._joined(turn.tokens, outputs)
            leaves = {name: joined[name].requires_grad_() for name, values in outputs.items() if values.requires_grad}
            gradients: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves.values()]
            if turn.owner is not None and stage.is_first:
                gradients = torch.autograd.grad(loss_of(turn, joined), [*leaves.values()], materialize_grads=True)
            total, own = torch.zeros((), device=self._job.device), turn.tokens.own
            for name, gradient in zip(leaves, gradients, strict=True):
                if stage.size > 1:
                    dist.broadcast(gradient := gradient.contiguous(), group=stage.group, group_src=0)
                total = total + (outputs[name][: len(own)] * gradient[own]).sum()
            return total

        self._run(stages, turns, surrogate)

    def _joined(self, tokens: Tokens, outputs: Outputs) -> Outputs:
        """Detached, and with the rows of every context-parallel rank."""
        joined = {name: values.detach() for name, values in outputs.items()}
        for name, values in joined.items() if self._layout.cp > 1 else ():
            joined[name] = values.new_zeros(len(tokens.inputs.rows), *values.shape[1:])
            joined[name][tokens.own] = values[: len(tokens.own)]
            dist.all_reduce(joined[name], group=self._groups.megatron.cp)
        return joined

    def _run(self, stages: Sequence[nn.Module], turns: list[Turn], finish: Callable[[Turn, Outputs], Tensor]) -> None:
        # Between stages every micro-batch is padded to one length, which spares the ranks an exchange of shapes.
        longest = max(turn.tokens.per_rank for turn in turns)

        def step(remaining: Iterator[Turn], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            turn, stage = next(remaining), _unwrapped(model)
            hidden = model(turn.tokens)
            output = finish(turn, stage.score(hidden, turn.tokens)) if stage.post_process else padded(hidden, longest)
            return output, lambda loss: (loss, 0, None)

        # megatron-core compiles some functions unasked.
        with torch.compiler.set_stance("default" if self._job.compiles else "force_eager"):
            get_forward_backward_func()(
                forward_step_func=step, data_iterator=[iter(turns) for _ in stages], model=list(stages),
                num_microbatches=len(turns), seq_length=longest * self._groups.stage.size,
                micro_batch_size=_unwrapped(stages[0]).lanes, forward_only=not torch.is_grad_enabled(),
            )  # fmt: skip


def _unwrapped(model: nn.Module) -> Any:
    return getattr(model, "module", model)


def _samples(micro_batches: list[MicroBatch]) -> Iterator[Sequence[Sample]]:
    return (micro_batch.samples for micro_batch in micro_batches)
