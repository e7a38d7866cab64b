"""`nnunet-ext export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", required=True, type=Path, help="an nnU-Net results folder")
    parser.add_argument("-o", "--output", required=True, type=Path, help="a new or empty folder")
    parser.add_argument("--task", nargs="+", action="extend", default=[], metavar="NAME", help="default: all tasks")
    parser.add_argument("--folds", nargs="+", metavar="FOLD", help="default: the numbered folds, or else all")
    parser.add_argument("--onnx", action="store_true", help="also write an ONNX file for each task and fold")


def run(arguments: Namespace) -> None:
    from ..exporting.folder import export
    from ..inference.stored import StoredModel

    source = StoredModel(arguments.model, arguments.folds)
    for name, difference in export(source, arguments.output, arguments.task, arguments.onnx).items():
        print(f"{name}: largest difference from the trained network's logits {difference:.2g}")
    print(f"Wrote {arguments.output}")
