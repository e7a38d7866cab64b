"""nnU-Net folders for the benchmarks, under runs/, and the commands that fill them."""

import os
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.files import digest_of, read_json, write_json

from .common import SHARED

DATA = SHARED / "data"
ROOT = Path(os.environ.get("NNUNET_EXT_RUNS", "runs")).resolve()
RAW, PREPROCESSED, RESULTS = (ROOT / f"nnUNet_{name}" for name in ("raw", "preprocessed", "results"))
os.environ.update({folder.name: str(folder) for folder in (RAW, PREPROCESSED, RESULTS)})


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float
    """The largest resident memory of any one process, but never less than this one has had."""


def run(command: str, *arguments: object) -> Cost:
    """Run an installed command. Its output goes to runs/log.txt."""
    ROOT.mkdir(parents=True, exist_ok=True)
    start, program = time.perf_counter(), Path(sysconfig.get_path("scripts"), command)
    with (ROOT / "log.txt").open("ab") as log:
        process = subprocess.Popen(
            [program if program.exists() else command, *map(str, arguments)], stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed. See {ROOT / 'log.txt'}.")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 2**20)


def shared_dataset(name: str) -> str:
    """Link a data set of real scans into the workspace."""
    if not (DATA / name).is_dir():
        raise SystemExit(f"{DATA / name} is missing. Set NNUNET_EXT_SHARED to the folder that holds data/.")
    if not (RAW / name).exists():
        RAW.mkdir(parents=True, exist_ok=True)
        (RAW / name).symlink_to(DATA / name)
    return name


def merged_hippocampus() -> str:
    name = "Dataset904_Hippocampus"
    if not (RAW / name).exists():
        run("nnunet-ext", "merge", *map(shared_dataset, ("Dataset902_Anterior", "Dataset903_Posterior")), "-o", name)
    return name


def trained(dataset: str, trainer: str, fold: str, settings: list[str], device: str) -> tuple[Path, float]:
    """The folder of a model with these settings, and the seconds it took to train, with the stock commands.

    Each list of settings gets plans of its own, and a finished run is reused.
    """
    planner, configuration = ("MoSEPlanner", "2d") if trainer == "MoSETrainer" else ("DoDRepPlanner", "3d_fullres")
    plans, usual = (
        f"Plans{digest_of(settings)}",
        PREPROCESSED / dataset / f"{planner.removesuffix('Planner')}Plans.json",
    )
    plans += "" if fold == "all" else "Folds"  # beside numbered folds, our commands would pass over fold `all`
    model = RESULTS / dataset / f"{trainer}__{plans}__{configuration}"
    if not usual.is_file():
        run("nnUNetv2_plan_and_preprocess", "-d", dataset[7:10], "-pl", planner, "-npfp", 2)
    if not (timing := model / f"fold_{fold}" / "seconds.json").is_file():
        write_json(usual.with_stem(plans), read_json(usual) | {"plans_name": plans})
        run("nnunet-ext", "configure", dataset, configuration, "-p", plans, *settings)
        cost = run("nnUNetv2_train", dataset, configuration, fold, "-tr", trainer, "-p", plans, "-device", device)
        write_json(timing, cost.seconds)
    return model, read_json(timing)
