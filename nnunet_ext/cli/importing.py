"""`nnunet-ext import`."""

from argparse import ArgumentParser, Namespace

from ..errors import InputError
from ..tables import aligned


def add_arguments(parser: ArgumentParser) -> None:
    def add_list(flag: str, metavar: str, help: str, required: bool = False) -> None:
        parser.add_argument(flag, nargs="+", action="extend", default=[], required=required, metavar=metavar, help=help)

    add_list("--images", "PATTERN", "scan files or DICOM folders, a pattern for each channel", required=True)
    parser.add_argument("--masks", required=True, metavar="PATTERN", help="mask files, or folders of PNG slices")
    add_list("--label", "NAME=VALUES", "a structure and its values in the masks, like liver=1,2", required=True)
    parser.add_argument("-o", "--output", required=True, help="the new data set's name, like Dataset101_BTCV")
    add_list("--channel", "NAME", "each channel's modality (default: CT)")
    parser.add_argument("--prefix", default="", help="text to put before each case's name")
    add_list("--only", "CASE", "import only these cases; * ? and [0-4] are wildcards")
    add_list("--exclude", "CASE", "leave out these cases")
    parser.add_argument(
        "--mismatch",
        choices=["refuse", "exclude", "use-image"],
        default="refuse",
        help="for a mask whose header disagrees with its image's: stop (default), leave the case out, or give an "
        "equal-shaped mask the image's geometry",
    )
    parser.add_argument("--ct-offset", type=float, metavar="VALUE", help="what water reads in the CT, such as 1024")
    parser.epilog = "In a pattern, {case} is the case's name and * is any text: 'Training/img/img{case}.nii.gz'."


def run(arguments: Namespace) -> None:
    from ..data.dataset import new_dataset_folder
    from ..evaluation.legends import parse_label
    from ..importing.patterns import find_cases
    from ..importing.transfer import import_dataset, values_found

    scopes, labels = zip(*map(parse_label, arguments.label))
    if any(scopes):
        raise InputError("A label's name cannot hold a colon. Write it like liver=6.")
    dataset, outcomes = import_dataset(
        find_cases(arguments.images, arguments.masks, arguments.prefix, arguments.only, arguments.exclude),
        labels,
        new_dataset_folder(arguments.output),
        arguments.channel or ["CT"],
        arguments.mismatch,
        arguments.ct_offset,
    )
    new_values = {each.name: each.values for each in dataset.table.structures}
    rows = [
        [
            label.name,
            ",".join(map(str, label.values)),
            ",".join(map(str, new_values.get(label.name, [dataset.table.ignore_label]))),
            sum(not set(label.values).isdisjoint(outcome.values or ()) for outcome in outcomes),
        ]
        for label in labels
    ]
    print(aligned(["structure", "source values", "new values", "cases"], rows))
    if dropped := values_found(outcomes).difference(*(label.values for label in labels)):
        print(f"These values became background: {', '.join(map(str, sorted(dropped)))}")
    for outcome in outcomes:
        if outcome.note:
            print(f"{outcome.case.name}: {outcome.note}")
    print(f"Wrote {dataset.json['numTraining']} cases to {dataset.folder}")
