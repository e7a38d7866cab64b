"""`nnunet-ext cleanup`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import InputError
from ..tables import aligned


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", type=Path, required=True, help="a results folder, or an exported one")
    add_rule_arguments(parser)
    parser.add_argument("--clear", action="store_true", help="remove the stored rules first")
    parser.epilog = "With no option but -m, the rules are listed."


def add_rule_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--keep", action="append", default=[], metavar="NAME=N", help="keep the N largest components, or all"
    )
    parser.add_argument(
        "--inside", action="append", default=[], metavar="NAME=OUTER", help="clip NAME to OUTER, or to none"
    )


def run(arguments: Namespace) -> None:
    from ..evaluation.legends import read_table
    from ..inference.cleanup import Rules, load_rules, save_rules

    model = arguments.model
    if not (model / "plans.json").is_file():
        raise InputError(f"{model} has no plans.json. Give the folder that holds the model's fold folders.")
    structures = read_table(model / "dataset.json").structures
    rules = (Rules() if arguments.clear else load_rules(model)).changed(arguments.keep, arguments.inside, structures)
    if arguments.clear or arguments.keep or arguments.inside:
        save_rules(model, rules)
    print(aligned(["structure", "rules"], [[each.name, rules.describe(each.name) or "-"] for each in structures]))
