"""`nnunet-ext evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..tables import aligned
from .cleanup import add_rule_arguments


def add_arguments(parser: ArgumentParser) -> None:
    def add_folders(*flags: str, name: str, required: bool = True, help: str) -> None:
        metavar = f"[{name}=]FOLDER"
        parser.add_argument(
            *flags, nargs="+", action="extend", default=[], required=required, metavar=metavar, help=help
        )

    add_folders("-r", "--references", name="SITE", help="true masks, a folder for each site")
    add_folders(
        "-p", "--predictions", name="METHOD", help="folders with one name are seeds; {site} stands for each site's name"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="[SCOPE:]NAME=VALUES",
        help="a structure's values, like liver=1,2, in folders with no dataset.json, or else in the references; "
        "SCOPE is one site or method",
    )
    parser.add_argument("--structure", action="append", default=[], metavar="NAME", help="score only these")
    parser.add_argument(
        "--protocol",
        choices=["whole", "mose", "dodnet"],
        default="whole",
        help="whole scans (default); mose: only slices with ground truth; dodnet: clean-up, and HD95 in voxels",
    )
    add_rule_arguments(parser)
    parser.add_argument("--tolerance-mm", type=float, default=1.0, metavar="MM", help="of NSD (default: 1)")
    add_folders("--images", name="SITE", required=False, help="scans to draw on (default: imagesTs beside labelsTs)")
    parser.add_argument(
        "--worst", type=int, default=3, metavar="N", help="cases to draw per site, structure and method (default: 3)"
    )


def run(arguments: Namespace) -> None:
    from ..evaluation import display
    from ..evaluation.evaluate import evaluate
    from ..evaluation.protocols import PROTOCOLS
    from ..evaluation.scoring import EMPTY_KINDS
    from ..evaluation.study import plan_runs
    from ..evaluation.summary import Cell, Estimate

    protocol = PROTOCOLS[arguments.protocol]
    summary, notes = evaluate(
        plan_runs(arguments.references, arguments.predictions, arguments.label, arguments.structure),
        arguments.output,
        protocol,
        tolerance_mm=arguments.tolerance_mm,
        worst=arguments.worst,
        keep=arguments.keep,
        inside=arguments.inside,
        images=arguments.images,
    )

    def scores(own: dict[str, Estimate], sign: str = "") -> list[str]:
        return [f"{display.mean(own[m], m, sign)} {display.interval(own[m], m, sign)}" for m in protocol.metrics]

    titles, rows = [display.TITLES[metric] for metric in protocol.metrics], []
    for cell, estimates in summary.estimates.items():
        counts = summary.counts(cell)
        empty = ", ".join(f"{kind}: {counts[kind]}" for kind in EMPTY_KINDS if counts[kind])
        rows.append([*cell, counts["cases"] if cell in summary.results else "", *scores(estimates), empty])
    print(aligned([*Cell._fields, "cases", *titles, "empty"], rows), end="\n\n")
    if differences := [[*cell, other, *scores(own, "+")] for (cell, other), own in summary.differences().items()]:
        print(aligned([*Cell._fields, "minus", *titles], differences), end="\n\n")
    print(*notes, f"Wrote {arguments.output / 'report.html'} and the CSV files beside it.", sep="\n")
