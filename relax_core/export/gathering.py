"""Lets the first rank write a model that all ranks hold parts of, without gathering it at once."""

from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor

from relax_core.ranks import Ranks


class _OnDemand(Mapping[str, Tensor]):
    def __init__(self, names: Collection[str], fetch: Callable[[str], Tensor]) -> None:
        self._names, self._fetch = names, fetch

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_on_first_rank(
    ranks: Ranks,
    names: Collection[str],
    whole: Callable[[str], Tensor],
    write: Callable[[Mapping[str, Tensor]], None],
) -> None:
    """Every rank calls this. Each time `write` reads a weight, all of them run `whole` on its name."""
    if not ranks.is_first:
        nothing: list[str] = []
        while asked := ranks.gather(nothing):
            whole(*asked)
        return

    def fetch(name: str) -> Tensor:
        ranks.gather([name])
        return whole(name).cpu()

    try:
        write(_OnDemand(names, fetch))
    finally:
        ranks.gather([])
