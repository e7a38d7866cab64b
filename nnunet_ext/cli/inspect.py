"""`nnunet-ext inspect`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .predict import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-i", "--input", type=Path, help="a scan; without one, only the experts are drawn")
    parser.add_argument("-o", "--output", required=True, type=Path, help="a new or empty folder for the pictures")


def run(arguments: Namespace) -> None:
    from ..inference.inspection import inspect
    from ..inference.model import Model

    names = inspect(Model(arguments.model, arguments.folds, arguments.device), arguments.input, arguments.output)
    print(f"Wrote {', '.join(names)} in {arguments.output}")
