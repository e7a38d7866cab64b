"""Masks are written as text, a character for each voxel, so that every score can be worked out by eye."""

import base64
import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_ext.cli.main import main
from nnunet_ext.data.tasks import Structure
from nnunet_ext.evaluation.legends import Legend
from nnunet_ext.evaluation.protocols import dodnet_rules
from nnunet_ext.inference.cleanup import Rules

LIVER = {"liver": 1}
NESTED = {"liver": [1, 2], "tumour": 2}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(path, masks, labels=None, ending=".nii.gz", **ours):
    """Voxels are 2 mm along a text, and a space starts the next axial slice, 5 mm on."""
    Path(path).mkdir(parents=True, exist_ok=True)
    for case, text in masks.items():
        voxels = [[[int(digit) for digit in row]] for row in text.replace(".", "0").split()]
        image = sitk.GetImageFromArray(np.array(voxels, np.uint8))
        image.SetSpacing((2, 1, 5))
        sitk.WriteImage(image, f"{path}/{case}{ending}")
    if labels:
        content = {"labels": {"background": 0} | labels, "regions_class_order": [1, 2]}
        content |= {"nnunet_ext": {"format_version": 1} | ours} if ours else {}
        Path(path, "dataset.json").write_text(json.dumps(content))


def table(name):
    with Path("out", name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def evaluate(options="-r ref -p pred"):
    assert main(["evaluate", *options.split(), "-o", "out"]) == 0
    return table("cases.csv")


def column(rows, metric, *keys):
    return {"/".join(row[key] for key in keys or ("case", "structure")): float(row[metric]) for row in rows}


def summary(metric, value="mean", name="summary.csv"):
    rows = [row for row in table(name) if row["metric"] == metric and row[value]]
    return column(rows, value, "site", "structure", "method")


@pytest.fixture
def refusal(capsys):
    def run(options="-r ref -p pred"):
        assert main(["evaluate", *options.split(), "-o", "out"]) == 1
        assert not Path("out").exists()
        return capsys.readouterr().err

    return run


def test_structures_match_by_name_and_distances_are_in_mm(capsys):
    folder("Dataset001_Amos", {}, {"spleen": 1, "Liver": 6})
    folder("Dataset001_Amos/labelsTs", {"a": "66..1"})
    folder("pred", {"a": "121..", "spare": "1...."}, NESTED, ending=".nrrd")
    folder("pred/previews", {"a": "....."})
    Path("pred/volumes.csv").touch()
    Path("Dataset001_Amos/labelsTs/._a.nii.gz").touch()
    (row,) = evaluate("-r Dataset001_Amos/labelsTs -p pred")
    assert [row[key] for key in ("case", "structure", "site", "method")] == ["a", "liver", "Amos", "pred"]
    # The distances are 0, 0, 0, 0 and 2 mm, whose 95th percentile has the rank 3.8.
    assert [float(row[key]) for key in ("dice", "hd", "hd95", "nsd")] == pytest.approx([0.8, 2, 1.6, 0.8])
    printed = capsys.readouterr().out
    assert all(left_out in printed for left_out in ("spleen", "tumour", "spare"))


def test_labels_describe_unnamed_folders_or_their_scope():
    folder("amos", {"a": "66.9"})
    Path("amos/dataset.json").write_text(json.dumps({"labels": {"0": "background", "6": "liver"}}))
    folder("lits", {"b": "12.9"}, {"liver": 1, "cancer": 2})
    folder("chaos", {"c": "99.6"})
    folder("pred", dict.fromkeys("abc", "11.."), LIVER)
    rows = evaluate("-r amos lits chaos -p pred --label liver=9 --label lits:liver=1,2")
    assert column(rows, "dice", "site") == {"amos": 1, "lits": 1, "chaos": 1}


@pytest.mark.parametrize(("named", "unnamed"), [("ref", "pred"), ("pred", "ref")])
def test_names_on_one_side_need_a_label(named, unnamed, refusal):
    folder(named, {"a": "11."}, LIVER)
    folder(unnamed, {"a": "331"})
    assert re.search(f"{unnamed} has no dataset.json.*--label liver=1", refusal())
    assert column(evaluate("-r ref -p pred --label liver=3"), "dice") == {"a/liver": 1}


def test_without_names_equal_values_are_compared_and_empty_masks_counted():
    folder("ref", {"a": "11.", "b": "1.."})
    folder("pred", {"a": "1.7", "b": "..."})
    rows = evaluate()
    assert column(rows, "dice") == pytest.approx({"a/1": 2 / 3, "a/7": 0, "b/1": 0, "b/7": 1})
    assert [row["empty"] for row in rows] == ["", "reference", "prediction", "both"]
    assert column(rows, "hd")["b/1"] == pytest.approx((6**2 + 1**2 + 5**2) ** 0.5)
    assert summary("dice")["ref/1/pred"] == pytest.approx(1 / 3)
    assert summary("dice", "empty_prediction") == {"ref/1/pred": 1, "ref/7/pred": 0}


def test_only_what_the_task_labels_is_scored():
    labels, tasks = {"front": 1, "back": 2}, {"Front": ["front"], "Back": ["back"]}
    folder(
        "ref", {"a": "11..", "b": "..22"}, labels, tasks=tasks, cases={"a": {"task": "Front"}, "b": {"task": "Back"}}
    )
    folder("pred", {"a": "1122", "b": "1122"}, labels, tasks=tasks)
    rows = evaluate("-r ref -p pred --label both=1,2 --label pred:both=1,2")
    assert column(rows, "dice") == {"a/front": 1, "b/back": 1}


def test_a_source_data_set_matches_the_merged_name():
    folder("Dataset006_Lung", {}, {"cancer": 1})
    folder("Dataset006_Lung/labelsTr", {"a": "..1"})
    folder("pred", {"a": "1.2"}, {"Colon_cancer": 1, "Lung_cancer": 2})
    assert column(evaluate("-r Dataset006_Lung/labelsTr -p pred"), "dice") == {"a/Lung_cancer": 1}


def test_model_labels_and_ignored_voxels_are_left_out():
    labels = {"liver": 1, "spleen": 2}
    folder("ref", {"a": "11332", "b": "1...2"}, labels | {"ignore": 3}, cases={"a": {"model_labelled": ["spleen"]}})
    folder("pred", {"a": "1111.", "b": "1...2"}, labels)
    assert column(evaluate(), "dice") == {"a/liver": 1, "b/liver": 1, "b/spleen": 1}


def test_axis_order_does_not_matter_but_position_does(refusal):
    folder("ref", {"a": "11.. 1..."}, LIVER)
    folder("pred", {}, LIVER)
    turned = sitk.DICOMOrient(sitk.ReadImage("ref/a.nii.gz"), "IRA")
    shifted = sitk.Image(turned)
    shifted.SetOrigin((50, 0, 0))
    sitk.WriteImage(shifted, "pred/a.nii.gz")
    assert "not on the grid" in refusal()
    sitk.WriteImage(turned, "pred/a.nii.gz")
    assert column(evaluate(), "hd") == {"a/liver": 0}


def test_pictures_are_scored_in_two_dimensions():
    # The hole in a 3 x 3 square is inside it in 2D, so both surfaces are the same ring.
    for name, centre in ("ref", 1), ("pred", 0):
        Path(name).mkdir()
        Image.fromarray(np.array([[1, 1, 1], [1, centre, 1], [1, 1, 1]], np.uint8)).save(f"{name}/a.png")
        Path(name, "dataset.json").write_text(
            json.dumps({"labels": {"background": 0, "cell": 1}, "file_ending": ".png"})
        )
    (row,) = evaluate()
    assert (float(row["dice"]), float(row["hd"])) == (16 / 17, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-r ref -p few", "no prediction for 1 of the 2 cases in ref: b"),
        ("-r ref other -p pred", "missing for other"),
        ("-r ref few -p pred", "both have a case a"),
        ("-r ref ref -p pred", "Two sites"),
        ("-r ref -p pred pred", "twice"),
        ("-r ref -p m=pred m=spleen --label ref:spleen=2", "other structures"),
        ("-r nowhere -p pred", "not a folder"),
        ("-r . -p pred", "no masks"),
        ("-r ref -p spleen", "only the names liver"),
        ("-r ref -p pred --label liver=0", "above 0"),
        ("-r ref -p pred --label lits:liver=1", "no site or method"),
        ("-r ref -p pred --structure lung", "not on both sides"),
        ("-r ref -p pred --tolerance-mm nan", "finite"),
        ("-r ref -p pred --images nowhere", "not a folder"),
    ],
)
def test_bad_input_is_refused(options, cause, refusal):
    for name, cases in {"ref": "ab", "pred": "ab", "few": "a", "other": "c"}.items():
        folder(name, dict.fromkeys(cases, "1."), LIVER)
    folder("spleen", dict.fromkeys("ab", "1."), {"spleen": 1})
    assert cause in refusal(options)


def test_earlier_results_are_kept():
    folder("ref", {"a": "1."})
    folder("out", {"a": "1."})
    assert main(["evaluate", "-r", "ref", "-p", "ref", "-o", "out"]) == 1
    assert [file.name for file in Path("out").iterdir()] == ["a.nii.gz"]


def test_seeds_are_grouped_and_sites_weigh_alike():
    folder("x", {"a": "111", "b": "111"}, LIVER)
    folder("y", {"a": "111"}, LIVER)
    for run, masks in {"m_seed0": ("111", "1..", "111"), "m_seed1": ("1..", "...", "111")}.items():
        folder(f"{run}/x", {"a": masks[0], "b": masks[1]}, LIVER)
        folder(f"{run}/y", {"a": masks[2]}, LIVER)
    evaluate("-r x y -p m_seed0/{site} m_seed1/{site}")
    # At x the runs' means are (1 + 1/2) / 2 and (1/2 + 0) / 2. The cases' means are the same two numbers.
    assert summary("dice") == {"x/liver/m": 0.5, "y/liver/m": 1, "(average)/liver/m": 0.75}
    assert summary("dice", "run_sd")["x/liver/m"] == pytest.approx(0.5 / 2**0.5)
    assert (summary("dice", "low"), summary("dice", "high")) == ({"x/liver/m": 0.25}, {"x/liver/m": 0.75})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-r x y -p p/masks q/masks", {"x/predictions": 1, "y/predictions": 0}),
        ("-r x y -p m=q/masks m=p/masks", {"x/m": 1, "y/m": 0}),
        ("-r x -p p/masks r/masks", {"x/p/masks": 1, "x/r/masks": 0}),
    ],
)
def test_folders_find_their_site_and_method(options, expected):
    for name, masks in {"x": "a1", "y": "b1", "p/masks": "a1", "q/masks": "b.", "r/masks": "a."}.items():
        folder(name, {masks[0]: masks[1]}, LIVER)
    assert column(evaluate(options), "dice", "site", "method") == expected


def test_intervals_match_the_normal_approximation_and_differences_are_paired():
    lengths = np.random.default_rng(0).integers(1, 18, 40)
    folder("ref", {f"c{case}": "1".ljust(20, ".") for case in range(40)}, LIVER)
    for name, extra in ("a", 0), ("b", 2):
        folder(name, {f"c{case}": ("1" * (n + extra)).ljust(20, ".") for case, n in enumerate(lengths)}, LIVER)
    evaluate("-r ref -p a b --worst 0")
    hd = 2 * (lengths - 1)
    margin = 1.96 * hd.std() / 40**0.5
    found = [summary("hd", end)["ref/liver/a"] for end in ("low", "high")]
    assert found == pytest.approx([hd.mean() - margin, hd.mean() + margin], abs=0.07 * margin)
    for value in "mean", "low", "high":  # every case is 2 voxels worse, however much the cases differ
        assert summary("hd", value, "differences.csv") == pytest.approx({"ref/liver/b": 4})


def test_a_method_that_lacks_a_structure_has_no_average():
    folder("ref", {"a": "122"}, NESTED)
    folder("pred", {"a": "111"}, NESTED)
    folder("organ", {"a": "111"}, LIVER)
    evaluate("-r ref -p pred organ")
    assert summary("dice") == {
        "ref/liver/pred": 1,
        "ref/liver/organ": 1,
        "ref/tumour/pred": 0,
        "ref/(average)/pred": 0.5,
    }


@pytest.mark.parametrize("orientation", ["LPS", "SRA"])
def test_mose_scores_only_axial_slices_with_ground_truth(orientation):
    folder("ref", {"a": "11. ... ...", "b": "... ... ..."}, LIVER)
    folder("pred", {"a": "111 ... 111", "b": "1.. ... ..."}, LIVER)
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage("ref/a.nii.gz"), orientation), "ref/a.nii.gz")
    rows = evaluate("-r ref -p pred --protocol mose")
    assert [(row["dice"], row["hd"], row["empty"]) for row in rows] == [("0.8", "2.0", ""), ("", "", "reference")]
    assert [summary("dice", key)["ref/liver/pred"] for key in ("mean", "cases", "empty_reference")] == [0.8, 1, 1]


@pytest.mark.parametrize(("options", "dice"), [("", 6 / 7), ("--keep liver=2", 6 / 9)])
def test_dodnet_cleans_up_and_counts_voxels(options, dice):
    folder("ref", {"a": "121......"}, NESTED)
    folder("pred", {"a": "1211.11.2"}, NESTED)
    rows = evaluate(f"-r ref -p pred --protocol dodnet {options}")
    assert column(rows, "dice") == pytest.approx({"a/liver": dice, "a/tumour": 1})
    # Seven distances, the last 1 voxel: rank 5.7. Nine distances ending in 3 and 4 voxels: rank 7.6.
    in_voxels = 3.6 if options else 0.7
    assert [float(rows[0][key]) for key in ("hd95_voxels", "hd95")] == pytest.approx([in_voxels, 2 * in_voxels])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["kidney", "tumor"], Rules({"kidney": 2}, {"tumor": "kidney"})),
        (["left kidney", "spleen"], Rules({"left kidney": 1, "spleen": 1})),
        (["Vessel", "Tumour"], Rules()),
        (["cancer"], Rules({"cancer": 1})),
    ],
)
def test_dodnet_rules_follow_the_names(names, expected):
    assert dodnet_rules(Legend([Structure(name, (value,), value) for value, name in enumerate(names, 1)])) == expected


def test_names_stay_text_and_the_report_needs_no_other_file():
    labels = {"<script>{{7*7}}</script>": 1}
    folder("ref", {'=a"><b>': "11"}, labels)
    folder("pred", {'=a"><b>': "1."}, labels)
    assert evaluate("-r <i>=ref -p pred")[0]["case"] == "'=a\"><b>"
    page = Path("out/report.html").read_text("utf-8")
    assert "&lt;script&gt;{{7*7}}" in page
    assert not re.search(r'<script|<i>|"><b>|(src|href)="(?!data:)', page)


def test_the_worst_case_is_drawn_on_its_scan_where_it_is_wrong():
    folder("labelsTs", {"good": ".... 1111", "bad": ".... 11.."})
    folder("pred", {"good": ".... 111.", "bad": ".... .11."})
    folder("imagesTs", {"bad_0000": ".... ...9"})
    evaluate("-r labelsTs -p pred --worst 1")
    page = Path("out/report.html").read_text("utf-8")
    (encoded,) = re.findall(r'base64,([^"]+)" alt="1 in bad"', page)
    assert page.count("<img") == 1
    picture = Image.open(io.BytesIO(base64.b64decode(encoded)))
    *coloured, scan = (picture.getpixel((picture.width * (voxel + 0.5) // 4, 60)) for voxel in range(4))
    assert [np.argmax(colour) for colour in coloured] == [2, 1, 0]  # missed in blue, found in green, extra in red
    assert min(scan) > 240


def test_a_damaged_scan_costs_no_scores():
    folder("ref", {"a": "11"})
    folder("pred", {"a": "1."})
    Path("a.nii.gz").write_text("not a scan")
    assert len(evaluate("-r ref -p pred --images .")) == 1
    assert "a.nii.gz is truncated" in Path("out/report.html").read_text("utf-8")
