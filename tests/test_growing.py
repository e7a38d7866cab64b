import json
import shutil

import numpy as np
import pytest
import torch
from workspace import dice, ext, read, stock_predict

from nnunet_ext import Model
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import Scan
from nnunet_ext.data.tasks import Structure
from nnunet_ext.growing.completion import _filled
from nnunet_ext.inference.model import Prediction


def test_a_model_grows_twice_and_its_old_tasks_stay_bit_for_bit(trained, space, tmp_path):
    space.dataset("Dataset004_Kidney", {"kidney": "right_kidney"}, range(20, 26), (16, 32, 32), span_mm=(-150, 160))
    space.dataset("Dataset005_Lung", {"cancer": "lung_tumour"}, [30], (16, 32, 32), span_mm=(0, 240))
    before = {file: file.stat().st_mtime_ns for file in trained.dodrep.rglob("*")}
    once, twice = tmp_path / "once", tmp_path / "twice"
    assert (
        ext("add-task", "-m", trained.dodrep, "-d", 4, "-o", once, "epochs=1", "iterations=120", "foreground_share=0.5")
        == 0
    )
    assert ext("add-task", "-m", once, "-d", 5, "-o", twice, "epochs=1", "iterations=2") == 0
    assert before == {file: file.stat().st_mtime_ns for file in trained.dodrep.rglob("*")}
    assert not list(tmp_path.glob(".*")) and not space.results.exists()

    models, patch = [Model(folder) for folder in (trained.dodrep, once, twice)], torch.randn(1, 1, 16, 32, 32)
    with torch.no_grad():
        logits = [model.segmenter.networks[0](patch) for model in models]
    assert torch.equal(logits[0], logits[1][:, :3]) and torch.equal(logits[1], logits[2][:, :4])
    assert models[2].labels == {"liver": 1, "spleen": 3, "cancer": 2, "kidney": 4, "Lung_cancer": 5}
    scan, masks = phantom(100, (21, 40, 36), (-150, 160))
    assert dice(models[2].predict(scan).labels.voxels == 4, masks["right_kidney"]) > 0.6

    assert ext("export", "-m", twice, "-o", tmp_path / "export", "--task", "Kidney") == 0
    stock_predict(tmp_path / "export", trained.images, tmp_path / "masks")
    assert dice(read(tmp_path / "masks/case_100.nii.gz") == 4, masks["right_kidney"]) > 0.6


@pytest.mark.parametrize(
    "model, arguments, message",
    [
        ("dodrep", [2], "has a task Spleen already"),
        ("dodrep", [2, "stages=2"], "was fixed"),
        ("mose", [2], "no experts"),
    ],
)
def test_what_cannot_be_added_is_refused(trained, model, arguments, message, tmp_path, capsys):
    assert ext("add-task", "-m", getattr(trained, model), "-o", tmp_path / "new", "-d", *arguments) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_completed_labels_keep_the_given_ones_and_are_never_scored(trained, tmp_path):
    assert ext("complete-labels", "-m", trained.dodrep, "-d", 3, "-o", "Dataset009_Complete") == 0
    folder = trained.raw / "Dataset009_Complete"
    content = json.loads((folder / "dataset.json").read_text())
    assert content["labels"]["ignore"] == 4 and "tasks" not in content["nnunet_ext"]
    assert content["nnunet_ext"]["cases"]["Liver_case_000"]["model_labelled"] == ["spleen"]
    given, complete = (
        read(each / "labelsTr/Liver_case_000.nii.gz") for each in (trained.raw / "Dataset003_Abdomen", folder)
    )
    assert np.array_equal(np.where(np.isin(complete, (1, 2)), complete, 0), given)
    assert dice(complete == 3, phantom(0, (16, 32, 32), (-150, 160))[1]["spleen"]) > 0.7
    assert ext("check", 9) == 0
    masks = shutil.copytree(folder / "labelsTr", tmp_path / "masks")
    shutil.copy(trained.dodrep / "dataset.json", masks)
    assert ext("evaluate", "-r", folder / "labelsTr", "-p", masks, "-o", tmp_path / "scores", "--worst", 0) == 0
    scores = (tmp_path / "scores/cases.csv").read_text()
    assert "Liver_case_000,spleen" not in scores and "Liver_case_000,liver" in scores


def test_filling_in_on_paper():
    liver, vessel, kidney = Structure("liver", (1, 2), 1), Structure("vessel", (2,), 2), Structure("kidney", (3,), 3)
    labels = np.array([1, 1, 1, 0, 0, 0, 0, 4], np.uint8)
    probabilities = np.array([[0.9, 0.4, 0, 0.9, 0, 0, 0, 0], [0, 0, 0.9, 0, 0.9, 0.6, 0.3, 0.9]], np.float16)
    prediction = Prediction([vessel, kidney], Scan(labels, None), {}, [], {"probabilities": probabilities})
    # A vessel goes only inside the given liver, a kidney only outside it, and doubt never costs a given label.
    assert _filled(labels, [liver], [vessel, kidney], prediction, 0.75, 4).tolist() == [2, 1, 1, 0, 3, 4, 4, 4]
