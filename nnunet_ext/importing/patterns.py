"""Finding each case's images and mask from patterns like `Training/img/img{case}.nii.gz`."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ..data.dataset import Case
from ..errors import InputError

_CASE = "{case}"


def find_cases(
    images: Sequence[str], masks: str, prefix: str = "", only: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[Case]:
    """`images` has a pattern for each channel. `only` and `exclude` hold names, with wildcards and the prefix."""
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise InputError(f"--prefix {prefix!r} is not a plain name. Use letters, digits, _ and -, as in liver_.")
    patterns = [*images, masks]
    found = [{prefix + name: paths for name, paths in _matches(pattern).items()} for pattern in patterns]
    names = _selected(sorted({name for each in found for name in each}), only, exclude)
    for pattern, each in zip(patterns, found):
        if missing := [name for name in names if name not in each]:
            raise InputError(
                f"{pattern} matches nothing for {len(missing)} of {len(names)} cases: {', '.join(missing[:9])}. "
                "Correct the pattern, or leave them out with --exclude."
            )
        if name := next((name for name in names if len(each[name]) > 1), None):
            raise InputError(f"{each[name][0]} and {each[name][1]} are both case {name}. Narrow the pattern {pattern}.")
    if clash := [name for name, count in Counter(name.casefold() for name in names).items() if count > 1]:
        raise InputError(f"Two cases are called {clash[0]}, but for capitals. Rename one.")
    cases = [Case(name, [each[name][0] for each in found[:-1]], found[-1][name][0]) for name in names]
    if same := next((case for case in cases if len({*case.images, case.label}) < len(patterns)), None):
        raise InputError(f"Two patterns match the same file of case {same.name}. Make them differ.")
    return cases


def _matches(pattern: str) -> dict[str, list[Path]]:
    """Only `{case}` and `*` are special. Neither crosses a folder or matches a hidden file."""
    if _CASE not in pattern:
        raise InputError(f"{pattern} has no {_CASE}. Put it where the case's name is, as in 'images/{_CASE}.nii.gz'.")
    first, *rest = Path(pattern).expanduser().as_posix().split(_CASE)
    pieces = [piece.split("*") for piece in (first, *rest)]
    wildcards = "*".join(glob.escape(text) for piece in pieces for text in piece)
    start, *others = ("[^/]*?".join(map(re.escape, piece)) for piece in pieces)
    expression = f"{start}(?P<case>[^/.][^/]*?){'(?P=case)'.join(others)}"
    matches: dict[str, list[Path]] = {}
    for path in sorted(map(Path, glob.glob(re.sub(r"\*+", "*", wildcards)))):  # noqa: PTH207 (it may be absolute)
        if match := re.fullmatch(expression, path.as_posix()):
            matches.setdefault(match["case"], []).append(path)
    if not matches:
        raise InputError(f"{pattern} matches nothing. Check the path, and put the pattern in quotes.")
    return matches


def _selected(names: list[str], only: Sequence[str], exclude: Sequence[str]) -> list[str]:
    def matching(patterns: Sequence[str]) -> set[str]:
        found = [{name for name in names if name == each or fnmatchcase(name, each)} for each in patterns]
        if unused := [pattern for pattern, own in zip(patterns, found) if not own]:
            raise InputError(f"No case is called {unused[0]}. Write it like {names[0]}.")
        return {name for own in found for name in own}

    if not (selected := sorted(matching(only or ["*"]) - matching(exclude))):
        raise InputError("Every case is left out. Loosen --only or --exclude.")
    return selected
