"""The entry point. Each command is a module with `add_arguments` and `run`, which imports the library only in `run`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import InputError

COMMANDS = {
    "demo": "train and try both methods on phantoms",
    "import": "make an nnU-Net data set from downloads or clinic folders",
    "check": "find faults in a data set before training",
    "merge": "turn partially labelled data sets into one, with a task for each",
    "configure": "list or change the settings of a configuration",
    "predict": "segment scans with a trained model",
    "export": "write a self-contained model folder, or ONNX files",
    "evaluate": "score masks against references, and write a report",
    "cleanup": "store clean-up rules with a model, for predict to apply",
    "inspect": "draw a MoSE model's experts, their usage and a scan's shape maps",
    "add-task": "teach a trained DoDRepNet one more data set",
    "complete-labels": "fill in the structures that a merged data set lacks",
}


def program() -> int:
    """`main` in a process of its own, which seldom searches the many objects of torch and nnU-Net for garbage."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        return main()
    finally:
        gc.freeze()  # spares the search on the way out


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 on bad input and 2 on bad usage."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="nnunet-ext", description="MoSE and DoDRepNet for nnU-Net.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {name: commands.add_parser(name, help=summary, description=summary) for name, summary in COMMANDS.items()}
    name = parser.parse_args(arguments[:1]).command
    module = import_module(f".{name.replace('-', '_').replace('import', 'importing')}", __package__)
    module.add_arguments(parsers[name])
    try:
        return module.run(parsers[name].parse_intermixed_args(arguments[1:])) or 0
    except (InputError, OSError) as error:
        print(f"nnunet-ext {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
