"""Tensors by site, each made when it is first read."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from circuitaudit.engine.backend import Site


class LazyTables(Mapping[Site, Tensor]):
    def __init__(self, sites: Iterable[Site], make: Callable[[Site], Tensor]) -> None:
        self._locks = {site: threading.Lock() for site in sites}  # two lanes may ask at once
        self._make = make
        self._made: dict[Site, Tensor] = {}

    def __getitem__(self, site: Site) -> Tensor:
        with self._locks[site]:
            if site not in self._made:
                self._made[site] = self._make(site)
        return self._made[site]

    def __contains__(self, site: object) -> bool:
        return site in self._locks

    def __iter__(self) -> Iterator[Site]:
        return iter(self._locks)

    def __len__(self) -> int:
        return len(self._locks)
