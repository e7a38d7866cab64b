"""Dice after a short training on the stock commands. docs/accuracy.md has the results."""

import argparse

from . import hippocampus, liver, mots
from .common import print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=("liver", "hippocampus", "agreement", "mots", "mots-short"))
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--validate", action="store_true", help="score held-out training cases, to choose settings")
    parser.add_argument("--compare", action="store_true", help="the table of all rivals")
    parser.add_argument("--trainer", nargs=1, default=[], help="a rival's, such as DoDNetTrainer")
    arguments = parser.parse_intermixed_args()
    data, label = hippocampus if arguments.data == "hippocampus" else liver, " ".join(arguments.settings) or "default"
    if arguments.data == "agreement":
        rows = {label: liver.agreement(arguments.settings)}
    elif arguments.data.startswith("mots"):
        rows = mots.scores(arguments.settings, long_scans=arguments.data == "mots")
    elif arguments.compare:
        rows = data.comparison()
    else:
        rows = {label: (data.validation if arguments.validate else data.unseen)(arguments.settings, *arguments.trainer)}
    print_header("", *next(iter(rows.values())))
    for name, scores in rows.items():
        print_row([name, *(f"{value:.2f}" for value in scores.values())])


if __name__ == "__main__":
    main()
