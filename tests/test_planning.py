import json
from dataclasses import replace

import numpy as np
import pytest
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments, preprocess
from workspace import edit_json, ext, read, reorient_file

from nnunet_ext import registry
from nnunet_ext.errors import InputError
from nnunet_ext.settings import SETTINGS, parse_assignments, show

LIVER = {"liver": "liver"}


def derived(method, number=1, shape=None, spacing=None, copies=1, **settings):
    """A configuration, for the data set as it is or as if its scans had this `shape` and `spacing`."""
    planner = registry.find(f"{method}Planner")(number)
    if shape:
        case = replace(
            next(iter(planner.facts.values())), shape=shape, nonzero_shape=shape, body_shape=shape, spacing=spacing
        )
        planner.facts = {f"case_{index}": case for index in range(copies)}
    return planner.derive(settings, "name")["configurations"]["name"]


def settings_of(configuration):
    return configuration["nnunet_ext"]["settings"]


@pytest.mark.parametrize("method", ["MoSE", "DoDRep"])
def test_mixed_axis_orders_give_the_same_plans(space, method):
    space.dataset("Dataset001_Plain", LIVER, shape=(12, 24, 32))
    mixed = space.dataset("Dataset002_Mixed", LIVER, shape=(12, 24, 32))
    for case, code in enumerate(["RAS", "PIL", "SRA", "ASL"]):
        for file in mixed.glob(f"*/case_00{case}*"):
            reorient_file(file, code)
    first, second = (derived(method, number) | {"data_identifier": None} for number in (1, 2))
    assert first == second


def test_the_papers_data_shape_gives_the_papers_network(space):
    space.dataset("Dataset001_Liver", LIVER, [0])
    plans = derived("DoDRep", shape=[250, 480, 480], spacing=[1.5, 0.8, 0.8], copies=900, memory_gb=80)
    assert plans["architecture"]["arch_kwargs"]["features_per_stage"] == [32, 64, 128, 256, 256]
    assert plans["architecture"]["arch_kwargs"]["strides"] == [[1, 1, 1]] + [[2, 2, 2]] * 4
    assert plans["spacing"] == [1.5, 0.8, 0.8] and plans["batch_size"] == 16
    assert 0.8 < np.prod(plans["patch_size"]) / (64 * 192 * 192) <= 1
    assert settings_of(plans)["epochs"] * settings_of(plans)["iterations"] == 250_000


def test_memory_limits_patch_and_batch(space):
    space.dataset("Dataset001_Liver", LIVER, [0])
    big = {"shape": [250, 512, 512], "spacing": [1.5, 0.8, 0.8], "copies": 100}
    small, large = (derived("DoDRep", **big, memory_gb=gb) for gb in (4, 24))
    assert (
        np.prod(small["patch_size"]) < np.prod(large["patch_size"]) and 2 <= small["batch_size"] < large["batch_size"]
    )
    assert derived("MoSE", **big, memory_gb=4)["batch_size"] < derived("MoSE", **big)["batch_size"]
    with pytest.raises(InputError, match="memory_gb"):
        derived("DoDRep", **big, memory_gb=0.5, batch_size=4000)


def test_thick_slices_get_flat_kernels_and_come_first(space):
    space.dataset("Dataset001_Spine", {"spine": "spine"}, [0])
    sagittal = {"shape": [300, 256, 20], "spacing": [0.6, 0.6, 4.0]}
    plans = derived("DoDRep", **sagittal)
    assert plans["spacing"] == [4.0, 0.6, 0.6] and plans["nnunet_ext"]["mirror_axes"] == [0]
    assert plans["architecture"]["arch_kwargs"]["kernel_sizes"][0] == [1, 3, 3]
    slices = derived("MoSE", **sagittal)
    assert slices["nnunet_ext"]["layout"] == {"oriented": True, "first_axis": "sagittal", "crop": "body"}
    assert slices["patch_size"] == [304, 304]


def test_the_paper_recipe(space):
    space.dataset("Dataset001_Liver", LIVER, [0])
    mose = settings_of(derived("MoSE", shape=[50, 512, 512], spacing=[5, 0.8, 0.8], copies=30, recipe="paper"))
    expected = {"adapter_width": 4, "learning_rate": 3e-3, "experts": 1024, "top_k": 512, "warmup_steps": 500}
    assert (expected | {"slice_size": 384, "ct_window": [-200, 400], "weight_decay": 0.1}).items() <= mose.items()
    assert mose["decoder_learning_rate"] == 3e-3 and mose["enlarging"] == "bilinear"
    assert mose["epochs"] * mose["iterations"] * mose["batch_size"] == pytest.approx(150 * 1500, rel=0.02)
    short = settings_of(derived("MoSE", epochs=5, iterations=50))
    assert (short["warmup_steps"], short["lr_warmup_steps"]) == (50, 20)
    assert short["decoder_learning_rate"] == pytest.approx(1.5e-4)
    dodrep = derived("DoDRep", recipe="paper")
    assert {"optimizer": "sgd", "learning_rate": 0.01, "batch_size": 16}.items() <= settings_of(dodrep).items()
    assert dodrep["nnunet_ext"]["intensities"]["0"] == {
        "low": -325,
        "high": 325,
        "zero": 0,
        "unit": 325,
        "hounsfield": True,
    }


def test_the_ct_window_does_not_depend_on_the_labels(space):
    space.dataset("Dataset001_Liver", LIVER)
    space.dataset("Dataset002_Spine", {"spine": "spine"})
    liver, spine = (derived("DoDRep", number)["nnunet_ext"]["intensities"]["0"] for number in (1, 2))
    assert liver == spine and liver["low"] < -800


@pytest.mark.parametrize(
    "labels, axes",
    [
        ({"spine": "spine"}, [2]),
        ({"liver": "liver"}, []),
        ({"atrium_left": "spine"}, []),
        ({"RightAtrium": "spine"}, []),
        ({"first": "left_kidney", "second": "right_kidney"}, []),
    ],
)
def test_a_sided_structure_turns_mirroring_off(space, labels, axes):
    space.dataset("Dataset001_Organs", labels)
    assert derived("DoDRep")["nnunet_ext"]["mirror_axes"] == axes


def test_the_data_identifier_follows_the_data_and_its_settings_only(space):
    space.dataset("Dataset001_Liver", LIVER)
    identifier = derived("MoSE")["data_identifier"]
    assert derived("MoSE", epochs=3, experts=8)["data_identifier"] == identifier
    changed = [derived("MoSE", slice_size=64), derived("MoSE", ct_window=[0, 100])]
    space.dataset("Dataset001_Liver", {"liver": "spleen"}, [2])
    assert len({identifier, *(plans["data_identifier"] for plans in (*changed, derived("MoSE")))}) == 4


def test_preprocessing_again_leaves_finished_data_alone(space):
    space.dataset("Dataset001_Liver", LIVER)
    assert plan_experiments([1], "MoSEPlanner") == "MoSEPlans"
    stamps = []
    for _ in range(2):
        preprocess([1], "MoSEPlans", ["2d"], [1])
        stamps.append({file: file.stat().st_mtime_ns for file in space.preprocessed.glob("*/MoSE_*/*")})
    assert stamps[0] == stamps[1] and len(stamps[0]) == 15


def test_settings_survive_replanning_and_are_inherited(space, capsys):
    space.dataset("Dataset001_Liver", LIVER)
    plan_experiments([1], "MoSEPlanner")
    file = space.preprocessed / "Dataset001_Liver" / "MoSEPlans.json"
    space.configure(1, "MoSE", "epochs=7 experts=32")
    edit_json(file, lambda plans: plans["configurations"].update(child={"inherits_from": "2d", "batch_size": 5}))
    plan_experiments([1], "MoSEPlanner", gpu_memory_target_in_gb=12)
    assert json.loads(file.read_text())["configurations"]["2d"]["architecture"]["arch_kwargs"]["top_k"] == 16
    assert ext("configure", 1, "child", "-p", "MoSEPlans", "experts=auto") == 0
    capsys.readouterr()
    assert ext("configure", 1, "child", "-p", "MoSEPlans") == 0
    listed = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:])
    assert listed.keys() == SETTINGS["MoSE"].keys()
    assert [listed[key] for key in ("epochs", "experts", "batch_size", "memory_gb")] == ["7", "1024", "5", "12"]


@pytest.mark.parametrize(
    "assignment, message",
    [
        ("epoch=5", "Its settings are: recipe, epochs"),
        ("patch_size=8,8,8", "MoSE has no setting 'patch_size'"),
        ("epochs=2.5", "an integer from 1"),
        ("epochs=true", "an integer from 1"),
        ("learning_rate=NaN", "a number from"),
        ("slice_size=100", "a multiple of 16"),
        ("optimizer=adam", "one of adamw, sgd"),
        ("top_k=2000", "exceeds experts=1024"),
        ("ct_window=400,-200", "lowest value first"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_valid_ones(space, assignment, message, capsys):
    space.dataset("Dataset001_Liver", LIVER, [0])
    plan_experiments([1], "MoSEPlanner")
    before = (file := space.preprocessed / "Dataset001_Liver" / "MoSEPlans.json").read_text()
    assert ext("configure", 1, "2d", "-p", "MoSEPlans", "seed=1", assignment) == 1
    assert message in capsys.readouterr().err and file.read_text() == before


@pytest.mark.parametrize("method", SETTINGS)
def test_every_default_can_be_typed(method):
    for key, setting in SETTINGS[method].items():
        for value in setting.default, setting.paper:
            assert parse_assignments(method, [f"{key}={show(value)}"]) == {key: value}
    assert parse_assignments(method, ["learning_rate=.01", "weight_decay=1E-4"]) == {
        "learning_rate": 0.01,
        "weight_decay": 1e-4,
    }


@pytest.mark.parametrize("steps, level", [(49, "shifts"), (50, "light")])
def test_only_a_run_of_twenty_passes_turns_and_scales(space, steps, level):
    space.dataset("Dataset001_Liver", LIVER)  # five scans of one patch each
    assert settings_of(derived("DoDRep", epochs=1, iterations=steps, batch_size=2))["augmentation"] == level


def test_the_usual_size_is_in_voxels_of_the_planned_spacing(space):
    labels = space.dataset("Dataset001_Liver", LIVER) / "labelsTr"
    median = np.median([np.count_nonzero(read(file)) for file in labels.iterdir()])
    assert derived("DoDRep")["nnunet_ext"]["usual_voxels"] == {"liver": median}
    finer = registry.find("DoDRepPlanner")(1).derive({"spacing": [10, 15, 15]}, "name")["configurations"]["name"]
    assert finer["nnunet_ext"]["usual_voxels"] == {"liver": 2 * median}
