"""`nnunet-ext complete-labels`."""

from argparse import ArgumentParser, Namespace

from .predict import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-d", "--dataset", required=True, help="number or name of a merged data set")
    parser.add_argument("-o", "--output", required=True, help="the new data set's name, like Dataset905_Complete")
    parser.add_argument(
        "--confidence", type=float, default=0.75, help="less sure voxels are ignored (default: %(default)s)"
    )


def run(arguments: Namespace) -> None:
    from ..data.dataset import RawDataset, new_dataset_folder
    from ..growing.completion import complete_labels
    from ..inference.model import Model

    dataset, output = RawDataset.find(arguments.dataset), new_dataset_folder(arguments.output)
    complete_labels(Model(arguments.model, arguments.folds, arguments.device), dataset, output, arguments.confidence)
    print(f"Wrote {output}. Its dataset.json lists the model-labelled structures of each case.")
