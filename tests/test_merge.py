import json
import shutil
from collections import Counter

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from workspace import edit_json, ext, read, reorient_file

from nnunet_ext.data.assembly import label_map, structure_masks
from nnunet_ext.data.dataset import RawDataset
from nnunet_ext.data.label_managers import SigmoidLabelManager
from nnunet_ext.data.splits import make_splits
from nnunet_ext.data.tasks import Structure, TaskTable


@pytest.fixture
def decathlon(space):
    space.dataset("Dataset003_Liver", {"liver": "liver", "cancer": "liver_tumour"}, [0, 1])
    space.dataset("Dataset006_Lung", {"cancer": "lung_tumour"}, [0, 2], span_mm=(0, 240))
    space.dataset("Dataset007_Pancreas", {"pancreas": "pancreas", "cancer": "pancreas_tumour"}, [3, 4])
    space.dataset("Dataset008_HepaticVessel", {"Vessel": "vessel", "Tumour": "liver_tumour"}, [1, 5])
    return space


def merged(space, *arguments):
    assert ext("merge", *arguments, "-o", "Dataset100_All") == 0
    return RawDataset(space.raw / "Dataset100_All")


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_clashing_names_and_values_stay_apart_and_sources_untouched(decathlon, capsys):
    before = snapshot(decathlon.raw)
    result = merged(decathlon, 3, 6, 7, 8)
    assert result.json["labels"] == {
        "background": 0, "liver": 1, "Liver_cancer": 2, "Lung_cancer": 3, "pancreas": 4, "Pancreas_cancer": 5,
        "Vessel": 6, "Tumour": 7,
    }  # fmt: skip
    assert result.table.tasks == {"Liver": [0, 1], "Lung": [2], "Pancreas": [3, 4], "HepaticVessel": [5, 6]}
    origin = {"task": "Lung", "source_dataset": "Dataset006_Lung", "source_case": "case_000"}
    assert result.table.cases["Lung_case_000"] == origin and len(result.cases) == result.json["numTraining"] == 8
    source = read(decathlon.raw / "Dataset007_Pancreas/labelsTr/case_003.nii.gz")
    assert np.array_equal(read(result.folder / "labelsTr/Pancreas_case_003.nii.gz"), np.array([0, 4, 5])[source])
    assert before.items() <= snapshot(decathlon.raw).items()
    assert "Lung_cancer" in capsys.readouterr().out


def test_structures_can_be_joined_and_nested(decathlon):
    result = merged(
        decathlon, 8, 3, "--join", "tumour=Liver/cancer,hepaticvessel/tumour", "--nest", "liver=tumour,Vessel"
    )
    assert result.json["labels"] == {"background": 0, "liver": [1, 2, 3], "Vessel": 1, "tumour": 2}
    assert result.json["regions_class_order"] == [3, 1, 2]
    assert result.json["nnunet_ext"]["tasks"] == {"HepaticVessel": ["Vessel", "tumour"], "Liver": ["liver", "tumour"]}


def test_regions_ignore_labels_formats_and_absent_structures_carry_over(space):
    liver = space.dataset("Dataset001_Liver", {"liver": "liver", "tumour": "liver_tumour", "ignore": "spine"}, [0])
    regions = {"background": 0, "liver": [1, 2], "tumour": 2, "ignore": 3}
    edit_json(liver / "dataset.json", lambda content: content.update(labels=regions, regions_class_order=[1, 2]))
    spleen = space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, [1])
    space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, [2], span_mm=(-200, -100))
    expected = read(spleen / "labelsTr/case_001.nii.gz")
    reorient_file(spleen / "labelsTr/case_001.nii.gz", "RSA")
    for file in list(spleen.glob("*/*.nii.gz")):
        sitk.WriteImage(sitk.ReadImage(str(file)), str(file).replace(".nii.gz", ".nrrd"))
    edit_json(spleen / "dataset.json", lambda content: content.update(file_ending=".nrrd"))
    result = merged(space, 2, 1)
    assert result.json["labels"] == {"background": 0, "spleen": 1, "liver": [2, 3], "tumour": 3, "ignore": 4}
    assert np.array_equal(read(result.folder / "labelsTr/Spleen_case_001.nii.gz"), expected)
    assert not read(result.folder / "labelsTr/Spleen_case_002.nii.gz").any()
    assert set(np.unique(read(result.folder / "labelsTr/Liver_case_000.nii.gz"))) == {0, 2, 3, 4}


def test_a_held_out_scan_leaves_every_task(decathlon):
    (decathlon.root / "test.txt").write_bytes("\ufeffLiver/case_001\r\n\r\ncase_003_0000.nii.gz\r\n".encode())
    result = merged(decathlon, 3, 7, 8, "--hold-out", decathlon.root / "test.txt")
    held_out = sorted(file.name.removesuffix(".nii.gz") for file in (result.folder / "labelsTs").iterdir())
    assert held_out == ["HepaticVessel_case_001", "Liver_case_001", "Pancreas_case_003"]
    assert len(result.cases) == result.json["numTraining"] == 3


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([3, 9], "cannot mix modalities"),
        ([3, 3], "given twice"),
        ([3, 6, "--nest", "liver=cancer"], "Choose from: Liver/liver, Liver/cancer, Lung/cancer"),
        ([3, 8, "--nest", "liver=Vessel", "--nest", "Vessel=liver"], "also contains"),
        ([3, 8, "--join", "liver=cancer,Tumour"], "belongs to Liver/liver"),
        ([3, 6, "--hold-out", "ambiguous.txt"], "Liver/case_000 or Lung/case_000"),
        ([3, 6, "--hold-out", "empty.txt"], "empty.txt is empty"),
        ([3, 10], "case_000_0000.nii.gz is truncated"),
    ],
)
def test_a_refused_merge_says_why_and_leaves_nothing(decathlon, arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(decathlon.root)
    (decathlon.root / "ambiguous.txt").write_text("case_000")
    (decathlon.root / "empty.txt").touch()
    mri = shutil.copytree(decathlon.raw / "Dataset006_Lung", decathlon.raw / "Dataset009_Brain")
    edit_json(mri / "dataset.json", lambda content: content.update(channel_names={"0": "T1"}))
    cut = shutil.copytree(decathlon.raw / "Dataset006_Lung", decathlon.raw / "Dataset010_Cut") / "imagesTr"
    (cut / "case_000_0000.nii.gz").write_bytes((cut / "case_000_0000.nii.gz").read_bytes()[:2000])
    before = set(decathlon.raw.iterdir())
    assert ext("merge", *arguments, "-o", "Dataset100_All") == 1
    assert message in capsys.readouterr().err
    assert set(decathlon.raw.iterdir()) == before


def test_the_output_may_be_an_empty_folder_but_not_a_full_one(decathlon, capsys):
    (decathlon.raw / "Dataset100_All").mkdir()
    merged(decathlon, 3, 6)
    assert ext("merge", 3, 7, "-o", "Dataset100_All") == ext("merge", 3, 7, "-o", "Dataset003_Other") == 1
    assert "not empty" in capsys.readouterr().err


def test_a_sources_own_folds_are_kept(space):
    liver = space.dataset("Dataset001_Liver", {"liver": "liver"}, range(6), (4, 16, 16))
    space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, range(10, 15), (4, 16, 16))
    folds = [[0, 1], [2], [3], [4], [5]]
    (liver / "splits_final.json").write_text(
        json.dumps([{"train": [], "val": [f"case_00{n}" for n in f]} for f in folds])
    )
    result = merged(space, 1, 2)
    splits = make_splits({case.name: case.name for case in result.cases}, result.table)
    assert [[int(case[-1]) for case in split["val"] if "Liver" in case] for split in splits] == folds


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_and_keep_copies_together(seed):
    random = np.random.default_rng(seed)
    cases = {f"{task}{n}": {"task": task} for task in "abc" for n in range(random.integers(3, 40))}
    scans = {case: case for case in cases} | {"b0": "a0", "c1": "a0", "c2": "b2"}
    splits = make_splits(scans, TaskTable([], {task: [] for task in "abc"}, False, None, cases))
    assert sorted(case for split in splits for case in split["val"]) == sorted(cases)
    for split in splits:
        assert sorted(split["train"] + split["val"]) == sorted(cases)
        assert not {scans[case] for case in split["train"]} & {scans[case] for case in split["val"]}
    for task in "abc":
        counts = [Counter(case[0] for case in split["val"])[task] for split in splits]
        assert max(counts) - min(counts) <= 1


def test_inner_beats_outer_and_otherwise_confidence_wins():
    structures = [Structure("liver", (1, 2), 1), Structure("tumour", (2,), 2), Structure("kidney", (3,), 3)]
    logits = torch.tensor([[9.0, 9, 2, 9, -1, -1], [1, -1, -1, 1, 1, -1], [-1, 3, 3, 3, -1, -1]])
    assert label_map(logits, structures).tolist() == [2, 1, 3, 3, 2, 0]
    assert structure_masks(logits, structures)[0].tolist() == [True, True, True, True, True, False]


@pytest.mark.parametrize("labels, channels", [({"a": 1}, 2), ({"b": 2, "a": 1}, 3), ({"a": [1, 2], "b": 2}, 2)])
def test_probabilities_have_a_stock_models_channels_and_give_the_same_labels(labels, channels):
    manager = SigmoidLabelManager({"background": 0, **labels}, [1, 2])
    logits = torch.randn(manager.num_segmentation_heads, 500)
    probabilities = manager.apply_inference_nonlin(logits)
    assert len(probabilities) == channels
    assert torch.equal(
        manager.convert_probabilities_to_segmentation(probabilities), manager.convert_logits_to_segmentation(logits)
    )
    if manager.with_background:  # how the stock manager reads them
        assert torch.equal(probabilities.argmax(0), manager.convert_logits_to_segmentation(logits).long())
    with pytest.raises(ValueError, match="channels"):
        manager.convert_probabilities_to_segmentation(torch.rand(5, 500))
