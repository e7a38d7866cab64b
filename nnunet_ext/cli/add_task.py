"""`nnunet-ext add-task`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .predict import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-d", "--dataset", required=True, help="number or name of the new data set in nnUNet_raw")
    parser.add_argument("-o", "--output", required=True, type=Path, help="a new or empty folder for the new model")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="training settings, as for configure")
    parser.epilog = "After an interruption, the same command goes on from the last checkpoint."


def run(arguments: Namespace) -> None:
    from .. import registry
    from ..data.dataset import RawDataset
    from ..inference.stored import StoredModel
    from ..kernels.hardware import choose_device

    old, dataset = StoredModel(arguments.model, arguments.folds), RawDataset.find(arguments.dataset)
    registry.find("add_task")(old, dataset, arguments.output, arguments.settings, choose_device(arguments.device))
    print(f"Wrote {arguments.output}, with the tasks {', '.join(StoredModel(arguments.output).table.tasks)}")
