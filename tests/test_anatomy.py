"""What the methods must get right about a whole body, shown on phantoms with distractors."""

import numpy as np
from PIL import Image
from workspace import dice, ext

from nnunet_ext import Model
from nnunet_ext.data.phantoms import phantom


def test_mose_leaves_other_slices_empty_and_tells_left_from_right(space):
    """The kidneys look alike, and the heart looks like the liver."""
    organs, body = {name: name for name in ("liver", "left_kidney", "right_kidney")}, {"span_mm": (-200, 250)}
    space.dataset("Dataset001_Body", organs, range(10), (24, 48, 48), **body)
    settings = "epochs=1 iterations=500 batch_size=4 learning_rate=0.002 expert_learning_rate=0.01 augmentation=none"
    space.plan(1, "MoSE", settings)
    scan, masks = phantom(100, (24, 48, 48), **body)
    labels = Model(space.train(1, "MoSE")).predict(scan).labels.voxels
    for value, organ in enumerate(organs, 1):
        assert dice(labels == value, masks[organ]) > 0.75, organ
    assert not (labels == 2)[masks["right_kidney"]].any() and not (labels == 3)[masks["left_kidney"]].any()
    without = ~np.any([masks[organ] for organ in organs], (0, 2, 3))
    assert without.sum() >= 8 and masks["heart"][without].any() and not labels[without].any()


def test_inspect_draws_experts_usage_and_shape_maps(trained, tmp_path, capsys):
    assert ext("inspect", "-m", trained.mose, "-i", trained.images / "case_100_0000.nii.gz", "-o", tmp_path) == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["experts.png", "shape_maps.png", "usage.png"]
    red, green, blue = np.asarray(Image.open(tmp_path / "shape_maps.png").convert("RGB"), int).T
    assert np.mean((red > blue + 80) & (green > blue)) > 0.005  # an orange liver
    assert ext("inspect", "-m", trained.dodrep, "-o", tmp_path / "other") == 1
    assert "no shape experts" in capsys.readouterr().err
