"""`nnunet-ext check`."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="number or name of a data set in nnUNet_raw")
    parser.epilog = "Exits with 1 if it finds anything."


def run(arguments: Namespace) -> int:
    from ..data.checks import findings
    from ..data.dataset import RawDataset
    from ..data.survey import survey

    dataset = RawDataset.find(arguments.dataset)
    found = findings(dataset, survey(dataset))
    errors = sum(finding.is_error for finding in found)
    print(
        *found, f"{dataset.name}: {len(dataset.cases)} cases, {errors} errors, {len(found) - errors} warnings", sep="\n"
    )
    return int(bool(found))
