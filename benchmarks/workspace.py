"""nnU-Net folders for the benchmarks, under runs/, and the commands that fill them."""

import os
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.files import digest_of, read_json, write_json

from .common import DEVICE, SHARED

DATA = SHARED / "data"
ROOT = Path(os.environ.get("NNUNET_EXT_RUNS", "runs")).resolve()
RAW, PREPROCESSED, RESULTS = (ROOT / f"nnUNet_{name}" for name in ("raw", "preprocessed", "results"))
os.environ.update({folder.name: str(folder) for folder in (RAW, PREPROCESSED, RESULTS)})
os.environ["nnUNet_extTrainer"] = str(Path(__file__).with_name("stock_trainers"))  # noqa: SIM112  (nnU-Net's spelling)
_METHODS = {"MoSETrainer": ("MoSE", "2d")}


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


def trained(dataset: str, trainer: str, fold: str, settings: list[str]) -> tuple[Path, float]:
    """The folder of a model with these settings, and the seconds it took to train, with the stock commands.

    Each list of settings gets plans of its own, and a finished run is reused. A trainer from stock_trainers/ is named
    with its configuration, as in `StockTrainer:2d`.
    """
    trainer, _, stock = trainer.partition(":")
    method, configuration = ("nnUNet", stock) if stock else _METHODS.get(trainer, ("DoDRep", "3d_fullres"))
    usual = PREPROCESSED / dataset / f"{method}Plans.json"
    # Beside numbered folds, our commands would pass over fold `all`.
    plans = f"Plans{digest_of(settings)}{'' if fold == 'all' else 'Folds'}"
    model = RESULTS / dataset / f"{trainer}__{plans}__{configuration}"
    if not usual.is_file():
        options = ("-c", stock, "-np", 1) if stock else ("-pl", f"{method}Planner")
        run("nnUNetv2_plan_and_preprocess", "-d", dataset[7:10], *options, "-npfp", 1)
    if not (timing := model / f"fold_{fold}" / "seconds.json").is_file():
        own = read_json(usual) | {"plans_name": plans}
        if stock:
            own["configurations"][stock] |= {key: int(value) for key, value in (s.split("=") for s in settings)}
        write_json(usual.with_stem(plans), own)
        if not stock:
            run("nnunet-ext", "configure", dataset, configuration, "-p", plans, *settings)
        cost = run("nnUNetv2_train", dataset, configuration, fold, "-tr", trainer, "-p", plans, "-device", DEVICE.type)
        write_json(timing, cost.seconds)
    return model, read_json(timing)


def stock_masks(model: Path, images: Path, workers: int = 1) -> tuple[Cost, Path]:
    """The masks of fold `all` from the stock command, whose own default is three `workers` on either side."""
    output = ROOT / "masks" / model.parent.name / model.name / images.parent.name
    options = "-f", "all", "-device", DEVICE.type, "-npp", workers, "-nps", workers
    return run("nnUNetv2_predict_from_modelfolder", "-m", model, "-i", images, "-o", output, *options), output
