import itertools
from dataclasses import replace

import numpy as np
import pytest
from workspace import edit_json

from nnunet_ext import Model, Options, registry
from nnunet_ext.data.cropping import body_box
from nnunet_ext.data.geometry import Grid, Orientation
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import Scan, read_mask, write_scan


def on_a_table():
    """A trunk in rows 30 to 70 and columns 20 to 100, on a shell with a rail at each end."""
    ct = np.full((4, 120, 128), -1000.0)
    ct[:, 30:70, 20:100] = -100
    ct[:, 33:67, 23:97] = -800  # lungs behind a thin wall
    ct[:, 45:67, 50:70] = 40
    ct[:, 80, 2:126] = ct[:, 80:83, 2:5] = ct[:, 80:83, 123:126] = 300
    return ct


@pytest.mark.parametrize(
    "stored, water",
    [
        (lambda ct: ct, 0),
        (lambda ct: ct.clip(-160, 240), 0),
        (lambda ct: np.where(np.arange(120)[:, None] < 5, -3024, ct), 0),
        (lambda ct: ct + np.random.default_rng(0).normal(0, 60, ct.shape), 0),
        (lambda ct: (ct + 1024).astype(np.uint16), 1024),
    ],
)
def test_the_box_holds_the_trunk_with_a_margin_and_no_table(stored, water):
    assert body_box(stored(on_a_table()), water) == np.s_[0:4, 29:71, 18:102]


def test_an_arm_stays_and_an_empty_scan_stays_whole():
    ct = on_a_table()
    ct[2:, 40:52, 110:122] = 40
    assert body_box(ct) == np.s_[0:4, 29:71, 17:125]
    assert body_box(np.full((1, 5, 6), -1000)) == np.s_[0:1, 0:5, 0:6]


def test_a_moved_box_holds_the_same_voxels():
    array, box = np.arange(210).reshape(5, 6, 7), np.s_[1:3, 0:5, 4:6]
    for order, flips in itertools.product(itertools.permutations(range(3)), itertools.product((False, True), repeat=3)):
        turn = Orientation(order, flips)
        assert np.array_equal(turn.apply(array)[turn.move(box, array.shape)], turn.apply(array[box]))


def test_the_field_of_view_and_the_table_do_not_change_the_mask(trained):
    scan, _ = phantom(100, (16, 48, 48), (-150, 160))
    wide = np.pad(scan.voxels, ((0, 0), (3, 30), (20, 7)), constant_values=-1000)
    wide[:, 60] = 200
    model, options = Model(trained.mose), Options(probabilities=True)
    expected, found = (
        model.predict(scan, options),
        model.predict(Scan(wide, Grid(wide.shape, scan.grid.affine)), options),
    )
    assert np.array_equal(found.labels.voxels[:, 3:51, 20:68], expected.labels.voxels)
    assert found.volumes_ml == expected.volumes_ml and found.volumes_ml["liver"] > 500
    assert np.array_equal(found.extras["probabilities"][..., 3:51, 20:68], expected.extras["probabilities"])


def test_only_ct_whose_labels_lie_within_the_body_is_cropped(space):
    def crop(number, **settings):
        plans = registry.find("MoSEPlanner")(number).derive(settings, "2d")
        return plans["configurations"]["2d"]["nnunet_ext"]["layout"]["crop"]

    _, marker, mri = (space.dataset(f"Dataset00{n}_Liver", {"liver": "liver"}, range(2)) for n in (1, 2, 3))
    mask = read_mask(file := marker / "labelsTr" / "case_001.nii.gz")
    voxels = mask.voxels.copy()
    voxels[5, 0, 12] = 1
    write_scan(file, replace(mask, voxels=voxels))
    edit_json(mri / "dataset.json", lambda content: content.update(channel_names={"0": "MRI"}))
    assert crop(1) == "body"
    assert crop(1, recipe="paper") == crop(2) == crop(3) == "none"
