"""`nnunet-ext predict`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path


def add_model_arguments(parser: ArgumentParser) -> None:
    """For every command that runs a model."""
    parser.add_argument("-m", "--model", required=True, type=Path, help="an nnU-Net results folder, or an export")
    parser.add_argument("--folds", nargs="+", metavar="FOLD", help="default: the numbered folds, or else all")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-i", "--input", required=True, type=Path, help="a scan, or a folder of scans or DICOM files")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the folder for masks and tables")
    parser.add_argument("--task", nargs="+", action="extend", default=[], metavar="NAME", help="default: all tasks")
    parser.add_argument("--ct-offset", type=float, metavar="N", help="what water reads, for CT not in Hounsfield units")
    parser.add_argument("--part", type=_part, default=(1, 1), metavar="I/N", help="this job's share, from 1/N to N/N")
    parser.add_argument("--dry-run", action="store_true", help="list what would be done")
    parser.add_argument("--keep-strays", action="store_true", help="keep small pieces apart from a one-piece organ")
    speed = parser.add_argument_group("speed")
    speed.add_argument("--fast", action="store_true", help="the first fold only, no mirroring, and a step of 0.9")
    speed.add_argument("--no-mirroring", action="store_true", help="do not average over mirrored scans")
    speed.add_argument("--step", type=float, help="distance between tiles, as a share of the patch (default: 0.5)")
    extras = parser.add_argument_group("further outputs")
    extras.add_argument("--masks", action="store_true", help="one mask for each structure, so that overlaps survive")
    extras.add_argument("--probabilities", action="store_true", help="one probability map for each structure")
    extras.add_argument("--shape-map", action="store_true", help="MoSE's shape map for each structure")
    extras.add_argument("--dicom-seg", action="store_true", help="a DICOM SEG for each DICOM series")
    extras.add_argument("--preview", action="store_true", help="a picture of each mask on its scan")
    parser.epilog = "Exits with 1 if any scan failed."


def run(arguments: Namespace) -> int:
    from tqdm import tqdm

    from ..inference.batch import Batch
    from ..inference.model import Model, Options
    from ..inference.outputs import Wanted
    from ..inference.sources import Source

    def report(source: Source, outcome: str) -> None:
        tqdm.write(f"{source.origin}: {outcome}".encode(errors="replace").decode())

    model = Model(arguments.model, arguments.folds, arguments.device)
    effort = arguments.fast, not arguments.no_mirroring, arguments.step
    options = Options(arguments.task, *effort, arguments.ct_offset, keep_strays=arguments.keep_strays)
    wanted = Wanted(**{field.name: getattr(arguments, field.name) for field in fields(Wanted)})
    batch = Batch(model, arguments.input, arguments.output, options, wanted, arguments.part)
    for source in batch.skipped:
        report(source, f"skipped: {source.skipped}")
    if arguments.dry_run:
        for source in batch.finished:
            report(source, f"{source.name}.nii.gz is already done")
        for source in batch.pending:
            report(source, f"would fail: {source.error}" if source.error else f"would write {source.name}.nii.gz")
        return 0
    failed = len(batch.run(report))
    counts = f"{len(batch.pending) - failed} predicted, {len(batch.finished)} already done, {failed} failed"
    print(f"{counts}. Masks, volumes.csv and legend.csv are in {arguments.output}")
    return int(failed > 0)


def _part(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise ArgumentTypeError(f"{text!r} is not of the form I/N with I from 1 to N")
    return int(match[1]), int(match[2])
