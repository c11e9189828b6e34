"""Splits random draws over jobs, so that asking for more computes only the new ones."""

import re
from collections import defaultdict
from pathlib import Path

from circuitaudit.pipeline import paths

NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)\.parquet")


class DrawRanges:
    def __init__(self, directory: Path, size: int) -> None:
        self._size = size
        self._cached = defaultdict[str, dict[int, int]](dict)
        pattern = paths.outputs("random_baseline")["scores"].format(method="*", key="*")
        for path in directory.glob(pattern):
            if found := NAME.fullmatch(path.name):
                stops, start = self._cached[found[1]], int(found[2])
                stops[start] = max(int(found[3]), stops.get(start, 0))

    def cover(self, series: str, draws: int) -> list[tuple[int, int]]:
        """Cached ranges where there are some. The last of them may go past `draws`."""
        cached, ranges, start = self._cached[series], [], 0
        while start < draws:
            limits = [start + self._size, draws, *(later for later in cached if later > start)]
            ranges.append((start, cached.get(start) or min(limits)))
            start = ranges[-1][1]
        return ranges
