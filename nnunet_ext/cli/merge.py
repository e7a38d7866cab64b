"""`nnunet-ext merge`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from ..errors import InputError
from ..tables import aligned


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("datasets", nargs="+", metavar="DATASET", help="numbers or names of data sets in nnUNet_raw")
    parser.add_argument("-o", "--output", required=True, help="the new data set's name, like Dataset904_Abdomen")
    parser.add_argument("--join", action="append", default=[], metavar="NAME=A,B", help="make A and B one structure")
    parser.add_argument("--nest", action="append", default=[], metavar="OUTER=A,B", help="A and B lie inside OUTER")
    parser.add_argument("--hold-out", type=Path, metavar="FILE", help="test cases, one a line, as CASE or TASK/CASE")
    parser.epilog = "Refer to a structure as TASK/LABEL, like Liver/cancer, or by its name in the printed table."


def run(arguments: Namespace) -> None:
    from ..data.dataset import RawDataset, new_dataset_folder
    from ..data.merge import merge

    merged = merge(
        [RawDataset.find(name) for name in arguments.datasets],
        new_dataset_folder(arguments.output),
        joins=_groups(arguments.join),
        nests=_groups(arguments.nest),
        held_out=_case_list(arguments.hold_out) if arguments.hold_out else [],
    )
    table, rows = merged.table, []
    counts = Counter((case["task"], "held_out" in case) for case in table.cases.values())
    for task, indices in table.tasks.items():
        for structure in (table.structures[index] for index in indices):
            inside = ", ".join(outer.name for outer in table.structures if outer.contains(structure))
            rows.append([task, structure.name, structure.value, inside or "-", counts[task, False], counts[task, True]])
    print(aligned(["task", "structure", "value", "inside", "cases", "held out"], rows))
    print(f"Wrote {merged.folder}")


def _case_list(file: Path) -> list[str]:
    if cases := [line.strip() for line in file.read_text("utf-8-sig", "replace").splitlines() if line.strip()]:
        return cases
    raise InputError(f"{file} is empty, so every test case would be trained on. List them, one a line.")


def _groups(options: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for option in options:
        name, _, members = option.partition("=")
        if not name.strip() or not members.strip():
            raise InputError(f"{option!r} is not of the form NAME=A,B. Write it like liver=Liver/cancer.")
        groups.setdefault(name.strip(), []).extend(members.split(","))
    return groups
