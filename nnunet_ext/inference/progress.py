"""A progress bar over the tiles of many scans, and an early estimate of a long job's time."""

import sys
import time
from typing import Self

from tqdm import tqdm

_LONG_JOB_S = 60


class Progress:
    """Scans that have not been read yet are taken to be as large as the mean of those that have."""

    def __init__(self, scans: int) -> None:
        self.scans, self.sizes = scans, list[int]()
        self.bar = tqdm(unit="tile", disable=None, leave=False, smoothing=0.05)
        self.total = self.done = self.calls = 0
        self.last = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.bar.close()

    def begin(self, index: int, tiles: int) -> None:
        """Scan number `index` has `tiles`."""
        self.sizes.append(tiles)
        self.total = self.bar.total = self.done + tiles + (self.scans - index - 1) * sum(self.sizes) // len(self.sizes)

    def advance(self, tiles: int) -> None:
        self.done, self.calls, now = self.done + tiles, self.calls + 1, time.monotonic()
        self.bar.update(tiles)
        # The first batch also fuses kernels, so the second is the one to time.
        if self.calls == 2 and (left := (now - self.last) / tiles * (self.total - self.done)) > _LONG_JOB_S:
            tqdm.write(f"Expected time: about {tqdm.format_interval(left)}. --fast takes less.", sys.stderr)
        self.last = now
