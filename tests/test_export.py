import json

import numpy as np
import onnxruntime
import pytest
import torch
from workspace import dice, ext, read, stock_predict

from nnunet_ext import Model, Options
from nnunet_ext.exporting import folder


def test_an_export_predicts_like_its_source_and_holds_no_path(trained, model_folder, tmp_path, capsys):
    assert ext("export", "-m", model_folder, "-o", tmp_path / "export") == 0
    assert "largest difference" in capsys.readouterr().out
    for model, name in (model_folder, "source"), (tmp_path / "export", "exported"):
        stock_predict(model, trained.images, tmp_path / name)
    assert np.array_equal(*(read(tmp_path / name / "case_100.nii.gz") for name in ("source", "exported")))
    checkpoint = torch.load(tmp_path / "export/fold_all/checkpoint_final.pth", weights_only=True)
    assert "optimizer_state" not in checkpoint and not any("gates" in key for key in checkpoint["network_weights"])
    files = [file for file in (tmp_path / "export").rglob("*") if file.is_file()]
    assert not any(str(trained.root.parent).encode() in file.read_bytes() for file in files)
    card = (tmp_path / "export/MODEL_CARD.md").read_text()
    assert all(fact in card for fact in ("Modality: CT", "310 to 310 mm long", "| Liver | liver | 1 |", "not measured"))


@pytest.mark.parametrize("task, labels", [("Spleen", {"spleen": 3}), ("Liver", {"liver": [1, 2], "cancer": 2})])
def test_one_tasks_export_holds_only_that_task(trained, task, labels, tmp_path):
    assert ext("export", "-m", trained.dodrep, "-o", tmp_path / "export", "--task", task) == 0
    assert json.loads((tmp_path / "export/dataset.json").read_text())["labels"] == {"background": 0, **labels}
    weights = torch.load(tmp_path / "export/fold_all/checkpoint_final.pth")["network_weights"]
    assert {len(value) for key, value in weights.items() if key.endswith(".kernels")} == {1}
    stock_predict(tmp_path / "export", trained.images, tmp_path / "masks")
    expected = (
        Model(trained.dodrep).predict(trained.images / "case_100_0000.nii.gz", Options(tasks=[task])).labels.voxels
    )
    found = read(tmp_path / "masks/case_100.nii.gz")
    assert dice(found > 0, expected > 0) > 0.995 and set(np.unique(found)) == set(np.unique(expected))


def test_the_card_gives_the_dice_of_held_out_cases(space):
    space.dataset("Dataset001_Liver", {"a|b": "liver"})
    space.plan(1, "DoDRep")
    model = space.train(1, "DoDRep", 0)
    assert ext("export", "-m", model, "-o", space.root / "export") == 0
    expected = json.loads((model / "fold_0/validation/summary.json").read_text())["mean"]["1"]["Dice"]
    assert f"| {expected:.3f} on 1 cases |" in (card := (space.root / "export/MODEL_CARD.md").read_text())
    assert "a&#124;b" in card


def test_an_export_that_differs_fails_and_leaves_nothing(trained, tmp_path, monkeypatch, capsys):
    fuse = folder.fused_weights
    monkeypatch.setattr(folder, "fused_weights", lambda network, tasks: fuse(network, tasks[::-1]))
    assert ext("export", "-m", trained.dodrep, "-o", tmp_path / "export") == 1
    assert "differ from the model's" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_onnx_files_take_any_batch_and_hold_no_path(onnx_export):
    description = json.loads((onnx_export / "onnx/preprocessing.json").read_text())
    for task in description["tasks"].values():
        file = onnx_export / "onnx" / task["files"][0]
        images = np.random.default_rng(0).random((3, 1, *description["patch_size"]), np.float32)
        session = onnxruntime.InferenceSession(file)
        logits, alone = (session.run(["logits"], {"image": batch})[0] for batch in (images, images[2:]))
        assert logits.shape == (3, len(task["structures"]), *description["patch_size"])
        assert np.allclose(logits[2:], alone, atol=1e-2)
        assert b"site-packages" not in file.read_bytes() and b"nnunet_ext/" not in file.read_bytes()
