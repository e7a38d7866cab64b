"""`nnunet-ext configure`."""

from argparse import ArgumentParser, Namespace

from ..errors import InputError
from ..settings import SETTINGS, show, with_defaults
from ..tables import aligned


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="number or name of a planned data set")
    parser.add_argument("configuration", help="2d for MoSE, 3d_fullres for DoDRepNet, or one that inherits from them")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="KEY=auto restores the default; none: list all"
    )
    parser.add_argument("-p", "--plans", default="nnUNetPlans", help="the plans' name (default: %(default)s)")


def run(arguments: Namespace) -> None:
    from ..configuring import configure
    from ..data.dataset import dataset_name, nnunet_folder

    folder = nnunet_folder("nnUNet_preprocessed") / dataset_name(arguments.dataset)
    plans_file = folder / f"{arguments.plans}.json"
    if not plans_file.is_file():
        others = " or ".join(f"-p {file.stem}" for file in sorted(folder.glob("*Plans*.json")))
        raise InputError(
            f"{plans_file} does not exist. Run nnUNetv2_plan_and_preprocess{others and f', or use {others}'}."
        )
    method, chosen = configure(plans_file, arguments.configuration, arguments.settings)
    values = with_defaults(method, chosen)
    rows = [
        [key, show(values[key]), "default" if chosen.get(key) is None else "set", f"{setting.meaning} ({setting.kind})"]
        for key, setting in SETTINGS[method].items()
        if key in chosen or not arguments.settings
    ]
    print(aligned([f"{method} setting", "value", "", "meaning"], rows))
