"""Whole scans through the commands that users call, and the time spent outside the network."""

import math
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext import Model, Options
from nnunet_ext.data.phantoms import phantom, write_phantom_dataset
from nnunet_ext.data.scans import read_mask, read_scan, write_scan
from nnunet_ext.inference.sources import read_one
from nnunet_ext.inference.tiling import tile_starts

from . import hippocampus, liver
from .common import dice, print_header, print_row
from .mots import SOURCES
from .networks import Job, in_own_process, measure
from .workspace import DATA, RAW, ROOT, Cost, run, stock_masks, trained

SCRATCH, CHAOS = ROOT / "scans", DATA / "unseen_chaos" / "imagesTs" / "chaos_01_0000.nii.gz"


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(model: Path, source: Path, *options: object) -> tuple[Cost, Path]:
    shutil.rmtree(output := SCRATCH / "ours", ignore_errors=True)
    return run("nnunet-ext", "predict", "-m", model, "-i", source, "-o", output, *options), output


def agreement(first: Path, second: Path) -> str:
    """The lowest Dice between two folders' masks, of any label value that fills a thousand voxels."""
    names = [file.name for file in first.glob("*.nii.gz")]
    a, b = (np.concatenate([read_mask(folder / name).voxels.ravel() for name in names]) for folder in (first, second))
    return f"{min(dice(a == value, b == value) for value in np.flatnonzero(np.bincount(a) > 1000)[1:]):.2f}"


def mose_model() -> Path:
    return liver.model("all", [])[0]


def dodrep_model() -> Path:
    return hippocampus.model("all", [])[0]


def real_scans() -> None:
    print_header("scans", "command", "seconds", "plain network alone", "speed-up", "peak GB", "Dice with stock")
    for name, model, passes, job in (
        ("unseen_chaos", mose_model(), 78, Job("MoSE", 1, (384, 384))),
        ("unseen_hippocampus", dodrep_model(), 0, None),
    ):
        plain = passes * in_own_process(measure, job, "plain")[0] if job else None
        results = {"nnUNetv2_predict": stock_masks(model, DATA / name / "imagesTs", workers=3)}
        results["nnunet-ext predict"] = ours(model, DATA / name / "imagesTs")
        for command, (cost, masks) in results.items():
            against = [plain, f"{plain / cost.seconds:.1f}x"] if plain else ["", ""]
            same = agreement(masks, results["nnUNetv2_predict"][1])
            print_row([name, command, cost.seconds, *against, cost.peak_gb, same])


def small_seven_task_model() -> Path:
    """Barely trained: it shows what a scan costs outside the network."""
    if not (RAW / "Dataset910_Seven").exists():
        for number, (task, source) in zip(range(911, 918), SOURCES.items()):
            write_phantom_dataset(RAW / f"Dataset{number}_{task}", source.parts, [number], (40, 96, 96), (-170, 230))
        run("nnunet-ext", "merge", *range(911, 918), "-o", "Dataset910_Seven")
    settings = "epochs=1 iterations=1 batch_size=1 base_features=4 stages=2 spacing=1.5,0.8,0.8 patch_size=64,128,128"
    return trained("Dataset910_Seven", "DoDNetTrainer", "all", [*settings.split(), "mirror=none"])[0]


def long_scan(slices: int) -> Path:
    """At 2.5 mm for 100 slices, and at 1.5 mm for more."""
    if not (file := SCRATCH / f"long_{slices}" / "scan_0000.nii.gz").exists():
        half_length = slices * (2.5 if slices == 100 else 1.5) / 2
        write_scan(file, phantom(0, (slices, 512, 512), (-half_length, half_length))[0])
    return file


def outside_the_network() -> None:
    """Reading, preprocessing, resampling back and writing, for a liver and its tumour."""
    model, file, options = Model(small_seven_task_model(), device="cpu"), long_scan(100), Options(tasks=["Liver"])
    plans, output = model.stored.plans, str(SCRATCH / "outside")
    labels = {"labels": {"background": 0, "liver": 1}, "file_ending": ".nii.gz"}
    spline = {"is_seg": False, "order_z": 0, "force_separate_z": None}
    statistics = {"mean": 0, "std": 325, "percentile_00_5": -1000, "percentile_99_5": 500}
    stock_entries = {"preprocessor_name": "DefaultPreprocessor", "normalization_schemes": ["CTNormalization"]}
    changes = {"data": {"order": 3}, "seg": {"order": 1, "is_seg": True}, "probabilities": {"order": 1}}
    resampling = {f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in changes}
    resampling_options = {f"resampling_fn_{kind}_kwargs": spline | change for kind, change in changes.items()}
    stock_plans = plans | {
        "image_reader_writer": "SimpleITKIO",
        "foreground_intensity_properties_per_channel": {"0": statistics},
        "configurations": {"3d_fullres": model.stored.configuration | stock_entries | resampling | resampling_options},
    }

    def through_nnunet(content: dict[str, object]) -> tuple[float, float]:
        manager = PlansManager(content | {"label_manager": "LabelManager"})
        configuration, start = manager.get_configuration("3d_fullres"), time.perf_counter()
        data, _, properties = configuration.preprocessor_class(False).run_case(
            [str(file)], None, manager, configuration, labels
        )
        before, logits = time.perf_counter() - start, np.concatenate([-data, data]).astype(np.float16)
        arguments = configuration, manager, labels, output, False, torch.get_num_threads()
        return before, seconds_of(lambda: export_prediction_from_logits(logits, properties, *arguments))

    def through_ours() -> tuple[float, float]:
        model.segmenter.networks[0].predict = lambda tiles, tasks: tiles.expand(-1, 2, -1, -1, -1)
        start = time.perf_counter()
        prepared = model.prepare([read_scan(file)], options)
        return time.perf_counter() - start, seconds_of(
            lambda: write_scan(Path(f"{output}.nii.gz"), model.run(prepared, options).labels)
        )

    print_header("100 x 512 x 512", "read and preprocess, s", "resample back and write, s", "share of stock")
    times = {"stock plans": through_nnunet(stock_plans), "our plans, stock code": through_nnunet(plans)}
    times["nnunet-ext predict, with summing tiles"] = through_ours()
    for name, (before, after) in times.items():
        print_row([name, before, after, f"{(before + after) / sum(times['stock plans']):.0%}"])


def long_scans() -> None:
    model = small_seven_task_model()
    print_header("7 tasks, 11 structures", "seconds", "peak GB")
    for slices in 250, 1000:
        cost = ours(model, long_scan(slices), "--step", 1)[0]
        print_row([f"{slices} x 512 x 512", cost.seconds, cost.peak_gb])


def formats() -> None:
    """Reading unseen_chaos from each format, which is all that differs between their predictions."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from dicom_files import FORMS, write_series  # type: ignore[import-not-found]

    shutil.rmtree(folder := SCRATCH / "formats", ignore_errors=True)
    folder.mkdir(parents=True)
    inputs = {ending: folder / f"scan{ending}" for ending in (".nii.gz", ".nii", ".nrrd", ".mha")}
    for file in inputs.values():
        write_scan(file, read_scan(CHAOS))
    for form in "plain", "jpeg", "enhanced":
        write_series(inputs.setdefault(f"DICOM, {form}", folder / form), read_scan(CHAOS), **FORMS[form])
    print_header("78 x 512 x 512 from", "read, s", "same voxels as NIfTI")
    for name, path in inputs.items():
        start, scan = time.perf_counter(), read_one(path)
        print_row([name, time.perf_counter() - start, np.array_equal(scan.voxels, read_scan(CHAOS).voxels)])


def exports() -> None:
    """How long exporting takes, and how the exports' masks of real scans compare with the trained model's."""
    from nnunet_ext.exporting.onnx import onnx_runner

    shutil.rmtree(folder := SCRATCH / "exports", ignore_errors=True)
    print_header("model", "export, s", "scans in onnxruntime, s", "in torch, s", "Dice, folder", "Dice, ONNX")
    hippocampi = sorted((DATA / "unseen_hippocampus" / "imagesTs").iterdir())[:6]
    for name, trained_folder, scans in (
        ("MoSE", mose_model(), [CHAOS]),
        ("DoDRepNet", dodrep_model(), hippocampi),
    ):
        cost = run("nnunet-ext", "export", "-m", trained_folder, "-o", folder / name, "--onnx")
        model, exported = Model(trained_folder, device="cpu"), Model(folder / name, device="cpu")
        runners = [onnx_runner(file) for file in sorted((folder / name / "onnx").glob("*.onnx"))]
        network, masks, times = exported.segmenter.networks[0], [], []
        for each in model, exported, None:
            if each is None:  # the exported folder's pipeline, around the ONNX files
                exported.segmenter.has_shape_map = False
                network.predict = lambda tiles, runners=runners, **_: torch.cat([r(tiles) for r in runners], 1)
            start = time.perf_counter()
            masks.append(np.concatenate([(each or exported).predict(scan).labels.voxels.ravel() for scan in scans]))
            times.append(time.perf_counter() - start)
        print_row([name, cost.seconds, times[2], times[1], *(f"{dice(masks[0] > 0, m > 0):.2f}" for m in masks[1:])])


def precision() -> None:
    """Dice against the references with the fast path's bfloat16, and with the same weights in float32."""
    hippocampi = sorted((DATA / "unseen_hippocampus" / "imagesTs").iterdir())
    print_header("model", "Dice, fast", "Dice, float32")
    for name, folder, scans in ("MoSE", mose_model(), [CHAOS]), ("DoDRepNet", dodrep_model(), hippocampi):
        model, scores = Model(folder), []
        for model.segmenter.networks[0].float32 in False, True:
            scores.append(mean_dice(model, scans, Options()))
        print_row([name, *(f"{score:.2f}" for score in scores)])


def fast_preset() -> None:
    """Five small folds, with a patch small enough that a hippocampus takes many tiles."""
    settings = ["base_features=16", "patch_size=24,32,24"]
    folders = [hippocampus.model(str(fold), settings, "DoDNetTrainer")[0] for fold in range(5)]
    model, scans = Model(folders[0]), sorted((DATA / "unseen_hippocampus" / "imagesTs").iterdir())
    print_header("options", "Dice", "seconds", "tiles x folds for 1000 x 512 x 512 at the paper's patch")
    for name, options in ("default", Options()), ("--fast", Options(fast=True)):
        start, score = time.perf_counter(), mean_dice(model, scans, options)
        tiles = math.prod(map(len, tile_starts((1000, 512, 512), (64, 192, 192), options.effort.step)))
        print_row([name, f"{score:.2f}", time.perf_counter() - start, tiles * (options.effort.folds or 5)])


def mean_dice(model: Model, scans: list[Path], options: Options) -> float:
    """Over the scans and the values in their references. unseen_chaos labels tumour as liver."""
    scores = []
    for scan in scans:
        expected = read_mask(scan.parents[1] / "labelsTs" / scan.name.replace("_0000", "")).voxels
        found = model.predict(scan, options).labels.voxels.clip(max=expected.max())
        scores += [dice(found == value, expected == value) for value in range(1, expected.max() + 1)]
    return float(np.mean(scores))


def start_up() -> None:
    print_header("command", "seconds")
    for command in ("nnunet-ext", "--help"), ("nnunet-ext", "predict", "--help"), ("nnUNetv2_predict", "--help"):
        print_row([" ".join(command), run(*command).seconds])
