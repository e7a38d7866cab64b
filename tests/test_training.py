import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.run.run_training import run_training
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from PIL import Image
from workspace import CPU, TINY, dice, edit_json, ext, read, reorient_file, stock_predict

from nnunet_ext import Model
from nnunet_ext.data.scans import Scan, read_scan, write_scan
from nnunet_ext.errors import InputError
from nnunet_ext.trainers.schedule import rate_factor

LIVER = {"liver": "liver"}
METHODS = ["MoSE", "DoDRep"]


def weights(model, fold="all"):
    return torch.load(model / f"fold_{fold}" / "checkpoint_final.pth", weights_only=True)["network_weights"]


def same(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture
def liver(space):
    space.dataset("Dataset001_Liver", LIVER)
    return space


def test_both_methods_learn_and_stock_prediction_returns_every_task(trained, tmp_path):
    for model, values in (trained.mose, [(1, 2)]), (trained.dodrep, [(1, 2), (3,)]):
        stock_predict(model, trained.images, tmp_path / model.name)
        found, expected = read(tmp_path / model.name / "case_100.nii.gz"), read(trained.references / "case_100.nii.gz")
        assert min(dice(np.isin(found, own), np.isin(expected, own)) for own in values) > 0.7
    (log,) = (trained.dodrep / "fold_all").glob("training_log*")
    assert "Dice on validation patches: liver 0." in log.read_text() and ", spleen 0." in log.read_text()
    assert (trained.dodrep / "fold_all" / "progress.png").is_file()
    assert not (trained.dodrep / "fold_all" / "validation").exists()
    assert "case_" not in (trained.dodrep / "dataset.json").read_text()


def test_stock_plans_give_the_same_run_as_ours_and_keep_settings_through_replanning(liver, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")  # the stock planner takes this for its number of threads
    extract_fingerprints([1], num_processes=1)
    for method, configuration in ("MoSE", "2d"), ("DoDRep", "3d_fullres"):
        plan_experiments([1])
        assert ext("configure", 1, configuration, *TINY[method].split(), "epochs=1", "iterations=2") == 0
        plan_experiments([1])
        given = (liver.preprocessed / "Dataset001_Liver" / "nnUNetPlans.json").read_text()
        run_training("1", configuration, "all", f"{method}Trainer", device=CPU)
        model = liver.results / "Dataset001_Liver" / f"{method}Trainer__nnUNetPlans__{configuration}"
        saved = json.loads((model / "plans.json").read_text())
        assert (saved["plans_name"], list(saved["configurations"])) == ("nnUNetPlans", [configuration])
        assert (liver.preprocessed / "Dataset001_Liver" / "nnUNetPlans.json").read_text() == given
        assert (
            saved["configurations"][configuration].items()
            <= liver.plan(1, method)["configurations"][configuration].items()
        )
        assert same(weights(model), weights(liver.train(1, method)))
    with pytest.raises(InputError, match=r"cannot use 2d\. Train 3d_fullres"):
        run_training("1", "2d", "all", "DoDRepTrainer", device=CPU)


def test_merged_data_is_scored_on_labelled_structures_and_never_cut_to_one_component(space):
    space.dataset("Dataset001_Liver", LIVER)
    space.dataset("Dataset002_Vessel", {"vessel": "vessel"}, range(5, 10))
    assert ext("merge", 1, 2, "-o", "Dataset003_Both", "--nest", "liver=vessel") == 0
    space.plan(3, "DoDRep")
    for fold in range(5):
        model = space.train(3, "DoDRep", fold, export_validation_probabilities=fold == 0)
    summary = json.loads((model / "fold_0/validation/summary.json").read_text())
    assert [np.isnan(case["metrics"]["(1, 2)"]["Dice"]) for case in summary["metric_per_case"]] == [False, True]
    (file,) = (model / "fold_0/validation").glob("Vessel*.npz")
    assert np.load(file)["probabilities"][0].max() < 1e-6

    # Perfect masks with one speck each: removing all but the largest foreground component would win.
    for mask in model.glob("fold_*/validation/*.nii.gz"):
        reference = read_scan(space.raw / "Dataset003_Both/labelsTr" / mask.name)
        reference.voxels[0, 0, 0] = reference.voxels.max()
        write_scan(mask, reference)
    models = [{"plans": "DoDRepPlans", "configuration": "3d_fullres", "trainer": "DoDRepTrainer"}]
    best = find_best_configuration(3, models, num_processes=1)["best_model_or_ensemble"]
    crossval = json.loads((model / "crossval_results_folds_0_1_2_3_4/summary.json").read_text())
    assert [np.isnan(case["metrics"]["1"]["Dice"]) for case in crossval["metric_per_case"]] == [False] * 5 + [True] * 5
    assert best["result_on_crossval_post_pp"] == 1
    assert pickle.loads(Path(best["postprocessing_file"]).read_bytes())[1] == [
        {"labels_or_regions": 1},
        {"labels_or_regions": 2},
    ]


def test_a_fold_ensemble_is_the_mean_of_its_folds(liver, tmp_path):
    liver.plan(1, "DoDRep")
    liver.train(1, "DoDRep", 0)
    model, images = liver.train(1, "DoDRep", 1), liver.raw / "Dataset001_Liver/imagesTr"
    logits = {}
    for folds in (0,), (1,), (0, 1):
        stock_predict(model, images, tmp_path / "out", folds, save_probabilities=True)
        logits[folds] = torch.from_numpy(np.load(tmp_path / "out/case_004.npz")["probabilities"][1]).logit()
    assert (logits[0,] - logits[1,]).abs().mean() > 0.01
    assert torch.allclose(logits[0, 1], (logits[0,] + logits[1,]) / 2, atol=5e-3)


@pytest.mark.parametrize("code", ["LPS", "RAS", "PSL"])
def test_probabilities_line_up_with_a_stock_models(trained, code, tmp_path):
    """The reference, read by the stock reader, stands in for a perfect stock model."""
    for name in "imagesTs/case_100_0000.nii.gz", "labelsTs/case_100.nii.gz":
        (tmp_path / name).parent.mkdir()
        reorient_file(shutil.copy(trained.images.parent / name, tmp_path / name), code)
    stock_predict(trained.mose, tmp_path / "imagesTs", tmp_path / "ours", save_probabilities=True)
    reference, properties = SimpleITKIO().read_seg(str(tmp_path / "labelsTs/case_100.nii.gz"))
    ours = np.load(tmp_path / "ours/case_100.npz")["probabilities"]
    assert ours.shape == (3, *reference.shape[1:]) and dice(ours[0] < 0.5, np.isin(reference[0], (1, 2))) > 0.7
    np.savez(tmp_path / "stock.npz", probabilities=ours)
    (tmp_path / "stock.pkl").write_bytes(pickle.dumps(properties))
    files, labels = (
        [str(tmp_path / "stock.npz"), str(tmp_path / "ours/case_100.npz")],
        {"background": 0, "a": 1, "b": 2},
    )
    merge_files(files, str(tmp_path / "both"), ".nii.gz", SimpleITKIO(), LabelManager(labels, None))
    assert np.array_equal(read(tmp_path / "both.nii.gz"), read(tmp_path / "ours/case_100.nii.gz"))


@pytest.mark.parametrize("method", METHODS)
def test_mri_with_several_channels_regions_and_an_ignore_label(space, method):
    folder = space.dataset("Dataset001_Brain", {"organ": "liver", "core": "liver_tumour", "ignore": "spleen"})
    for file in sorted(folder.glob("imagesTr/*")):
        scan = read_scan(file)
        stripped = np.where(scan.voxels > -50, scan.voxels + 100, 0)
        for channel in range(2):
            write_scan(
                file.with_name(file.name.replace("_0000", f"_000{channel}")), Scan(stripped * (1 + channel), scan.grid)
            )
    entries = {"labels": {"background": 0, "organ": [1, 2], "core": 2, "ignore": 3}, "regions_class_order": [1, 2]}
    edit_json(folder / "dataset.json", lambda content: content.update(entries, channel_names={"0": "T1", "1": "T2"}))
    space.plan(1, method)
    model = space.train(1, method, 0, export_validation_probabilities=True)
    (probabilities,) = (model / "fold_0/validation").glob("*.npz")
    assert np.load(probabilities)["probabilities"].shape == (2, 12, 24, 24)
    assert (
        ext(
            "predict",
            "-m",
            model,
            "-i",
            folder / "imagesTr" / f"{probabilities.stem}_0001.nii.gz",
            "-o",
            space.root / "out",
        )
        == 0
    )
    name = f"{probabilities.stem}.nii.gz"
    assert np.mean(read(space.root / "out" / name) == read(probabilities.with_name(name))) > 0.98


def test_mose_trains_on_pictures(space):
    folder, random = space.raw / "Dataset001_Pictures", np.random.default_rng(0)
    for name, depth in ("imagesTr/{}_0000.png", (40, 50, 3)), ("labelsTr/{}.png", (40, 50)):
        (folder / name).parent.mkdir(parents=True)
        for case in "abcde":
            Image.fromarray(random.integers(0, 255 if len(depth) == 3 else 2, depth, np.uint8)).save(
                folder / name.format(case)
            )
    content = {"channel_names": dict(zip("012", "RGB")), "labels": {"background": 0, "cell": 1}, "file_ending": ".png"}
    (folder / "dataset.json").write_text(json.dumps(content))
    space.plan(1, "MoSE")
    (mask,) = (space.train(1, "MoSE", 0) / "fold_0/validation").glob("*.png")
    assert Image.open(mask).size == (50, 40)


@pytest.mark.parametrize("trainer", ["DoDNetTrainer", "PartialLabelTrainer"])
def test_the_rivals_train_predict_and_export_on_the_same_data(trained, trainer, tmp_path):
    model = trained.results / "Dataset003_Abdomen" / f"{trainer}__DoDRepPlans__brief"
    brief = {"inherits_from": "3d_fullres", "ext_epochs": 1, "ext_iterations": 2, "ext_augmentation": "strong"}
    edit_json(
        trained.preprocessed / "Dataset003_Abdomen/DoDRepPlans.json",
        lambda plans: plans["configurations"].update(brief=brief),
    )
    run_training("3", "brief", "all", trainer, "DoDRepPlans", device=CPU)
    assert len(list((trained.preprocessed / "Dataset003_Abdomen").glob("DoDRep_*"))) == 1
    assert ext("export", "-m", model, "-o", tmp_path / "spleen", "--task", "Spleen") == 0
    stock_predict(tmp_path / "spleen", trained.images, tmp_path / "masks")
    assert set(np.unique(read(tmp_path / "masks/case_100.nii.gz"))) <= {0, 3}


def test_tasks_are_drawn_equally_often(space):
    space.dataset("Dataset001_Liver", LIVER, range(9), (8, 16, 16))
    space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, [20], (8, 16, 16))
    assert ext("merge", 1, 2, "-o", "Dataset003_Both") == 0
    space.plan(3, "DoDRep", "epochs=1 iterations=100 augmentation=none")
    (trainer := space.trainer(3, "DoDRep")).initialize()
    drawn = Counter(case.partition("_")[0] for batch in trainer.get_dataloaders()[0] for case in batch["keys"])
    assert 80 < drawn["Spleen"] < 120 and drawn.total() == 200


def test_mose_sees_whole_unmirrored_slices_with_and_without_the_organ(liver):
    liver.plan(1, "MoSE", "epochs=1 iterations=60")
    (trainer := liver.trainer(1, "MoSE")).initialize()
    training, validation = (
        torch.cat([batch["target"] for batch in stream])[:, 0] for stream in trainer.get_dataloaders()
    )
    assert 0.1 < training.flatten(1).any(1).float().mean() < 0.9
    for masks in training, validation:
        columns = [mask.nonzero()[:, 1].float().mean() for mask in masks if mask.any()]
        assert max(columns) < 29  # the liver is on the image's left, and the centre is 32
    assert trainer.inference_allowed_mirroring_axes is None


def test_the_warm_up_is_dense_and_the_rate_changes_at_every_step(liver, monkeypatch):
    liver.plan(1, "MoSE", "epochs=1 iterations=10 lr_warmup_steps=2 early_rate_factor=1")
    (trainer := liver.trainer(1, "MoSE")).initialize()
    calls = []

    def record(module, inputs):
        calls.append((module.training, inputs[1], trainer.optimizer.param_groups[1]["lr"]))

    trainer.model.experts.register_forward_pre_hook(record)
    trainer.run_training()
    assert [call[:2] for call in calls] == [(True, True)] * 2 + [(True, False)] * 8 + [(False, False)]
    peak = trainer.settings["learning_rate"]
    assert [call[2] / peak for call in calls[:10]] == pytest.approx([0.5, 1] + [(1 - n / 8) ** 0.9 for n in range(8)])
    assert rate_factor(0, trainer.settings | {"lr_warmup_steps": 0}) == 1


@pytest.mark.parametrize(
    "settings, first, last, betas",
    [("early_rate_factor=4 adam_beta1=0.7", 2e-3, 5e-4, (0.7, 0.95)), ("recipe=paper", 1e-3, 1e-3, (0.9, 0.999))],
)
def test_each_part_of_mose_learns_at_its_own_rate(liver, settings, first, last, betas):
    liver.plan(1, "MoSE", f"learning_rate=0.001 decoder_learning_rate=0.0001 expert_learning_rate=0.01 {settings}")
    (trainer := liver.trainer(1, "MoSE")).initialize()
    rates = {parameter: group["peak_lr"] for group in trainer.optimizer.param_groups for parameter in group["params"]}
    parts = *trainer.model.encoder.blocks, trainer.model.decoder.mask_decoder, trainer.model.experts
    for part, expected in zip(parts, (first, last, 1e-4, 1e-2), strict=True):
        (rate,) = {rates[parameter] for parameter in part.parameters() if parameter.requires_grad}
        assert rate == pytest.approx(expected)
    assert {group["betas"] for group in trainer.optimizer.param_groups} == {betas}


def test_random_sam_weights_need_asking_for(liver):
    liver.plan(1, "MoSE", "sam_weights=auto")
    with pytest.raises(InputError, match="sam_weights=random"):
        liver.train(1, "MoSE")


def test_the_seed_decides_the_run_and_a_new_run_keeps_the_earlier_one(liver):
    liver.plan(1, "DoDRep")
    first, again = (weights(liver.train(1, "DoDRep")) for _ in range(2))
    liver.configure(1, "DoDRep", "seed=1")
    model = liver.train(1, "DoDRep")
    assert same(first, again) and not same(first, weights(model))
    earlier = sorted((model / "earlier_runs").iterdir())
    assert len(earlier) == 2 and same(first, weights(earlier[0]))
    assert Model(earlier[0]).stored.ours["settings"]["seed"] == 0


def test_a_fold_with_other_plans_than_its_siblings_is_refused(liver):
    liver.plan(1, "DoDRep")
    saved = (liver.train(1, "DoDRep", 0) / "plans.json").read_text()
    liver.configure(1, "DoDRep", "base_features=4")
    with pytest.raises(InputError, match="fold_0 had others: base_features was 8, now 4"):
        liver.train(1, "DoDRep", 1)
    with pytest.raises(InputError, match="no longer fit the checkpoint: base_features"):
        liver.train(1, "DoDRep", 0, continue_training=True)
    model = liver.train(1, "DoDRep", 0, only_run_validation=True, val_with_best=True)  # with the saved plans
    assert (model / "plans.json").read_text() == saved and (model / "fold_0/validation/summary.json").is_file()


def test_fold_all_validates_on_request_and_without_the_raw_data(liver):
    liver.plan(1, "DoDRep")
    liver.train(1, "DoDRep")
    shutil.rmtree(liver.raw)
    liver.train(1, "DoDRep")
    assert len(list(liver.train(1, "DoDRep", only_run_validation=True).glob("fold_all/validation/*.nii.gz"))) == 5


def test_a_users_own_splits_are_honoured(liver):
    splits = [{"train": ["case_000"], "val": ["case_003", "case_004"]}]
    (liver.raw / "Dataset001_Liver/splits_final.json").write_text(json.dumps(splits))
    liver.plan(1, "DoDRep")
    masks = liver.train(1, "DoDRep", 0).glob("fold_0/validation/*.nii.gz")
    assert sorted(mask.name[:8] for mask in masks) == splits[0]["val"]


@pytest.mark.parametrize("method", METHODS)
def test_training_and_prediction_on_a_gpu(liver, method, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    liver.plan(1, method, "epochs=2 iterations=60 learning_rate=0.003")
    gpu, images = torch.device("cuda"), liver.raw / "Dataset001_Liver/imagesTr"
    model = liver.train(1, method, 0, device=gpu)
    stock_predict(model, images, tmp_path / "stock", [0], gpu)
    for name, device in ("gpu", "cuda"), ("cpu", "cpu"):
        assert ext("predict", "-m", model, "-i", images, "-o", tmp_path / name, "--device", device) == 0
        assert dice(*(read(tmp_path / each / "case_000.nii.gz") > 0 for each in (name, "stock"))) > 0.97


def test_patches_move_about_a_scan_that_they_cover(liver):
    liver.plan(1, "DoDRep")
    (trainer := liver.trainer(1, "DoDRep")).initialize()
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder)
    loader, corner = trainer.make_loader(dataset, augment=True), {1: np.array([[0, 11, 23, 23]])}
    for forced in False, True:
        boxes = np.array([loader.get_bbox((12, 24, 24), forced, corner) for _ in range(200)])
        offsets = boxes.mean(1)[:, 2] - 12  # of the patch's centre from the scan's
        assert -3 <= offsets.min() <= -1.5 and 1.5 <= offsets.max() <= 3
