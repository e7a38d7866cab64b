"""Running a job for each case on threads. Reading, torch and compression release the GIL, and threads start at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from .kernels.hardware import usable_cpus


def map_cases[T, R](job: Callable[[T], R], cases: Sequence[T], description: str, workers: int = 4) -> list[R]:
    """`job` of each case, in order, with a progress bar. Each worker holds a scan, so memory limits their number."""
    with ThreadPoolExecutor(max(1, min(workers, usable_cpus()))) as pool:
        try:
            return list(tqdm(pool.map(job, cases), description, total=len(cases), delay=1, disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
