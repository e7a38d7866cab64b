"""Stray pieces of one-piece organs."""

import numpy as np
import pytest
import SimpleITK as sitk
from workspace import ext, read, stock_predict

from nnunet_ext import Model, Options, registry
from nnunet_ext.data.masks import Pieces
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import write_scan
from nnunet_ext.data.tasks import Structure
from nnunet_ext.inference.strays import stray_voxels
from nnunet_ext.mose.network import MoSE

LIVER, TUMOUR, KIDNEYS = Structure("liver", (1, 2), 1), Structure("tumour", (2,), 2), Structure("kidneys", (3,), 3)


def without_strays(line):
    """A row of labels, in a scan whose only near edges are the row's ends."""
    labels = np.pad(np.array([[list(map(int, line))]], np.uint8), ((1, 1), (1, 1), (0, 0)))
    labels[stray_voxels(labels, [LIVER, TUMOUR, KIDNEYS], ["liver"])] = 0
    return "".join(map(str, labels[1, 1]))


@pytest.mark.parametrize(
    "found, kept",
    [
        ("0111110100", "0111110000"),  # under a quarter of the main piece
        ("0111101000", "0111101000"),  # a quarter
        ("0112110200", "0112110000"),  # a tumour joins the liver around it, and leaves with it
        ("0333330300", "0333330300"),
        ("0111113100", "0111113100"),  # any label joins
        ("0111110130", "0111110030"),
        ("0111110001", "0111110000"),
        ("1111100001", "1111100000"),  # they leave the scan at opposite ends
        ("1111100010", "1111100000"),
        ("0000100000", "0000100000"),
        ("0000000000", "0000000000"),
    ],
)
def test_which_pieces_are_strays(found, kept):
    assert without_strays(found) == kept


@pytest.mark.parametrize("slices_around", [(0, 0), (0, 3), (3, 0)])
def test_pieces_in_the_same_outermost_slice_may_be_joined_beyond_it(slices_around):
    labels = np.pad([[[1, 1, 1, 1, 1, 0, 1]]], (slices_around, (1, 1), (1, 1)))
    assert not stray_voxels(labels, [LIVER], ["liver"]).any()


@pytest.mark.parametrize("seed", range(10))
def test_pieces_are_those_of_itk(seed):
    random = np.random.default_rng(seed)
    mask = np.pad(random.random((6, 7, 8)) < 0.08, random.integers(2, size=(3, 2)))
    numbers = sitk.GetArrayFromImage(sitk.ConnectedComponent(sitk.GetImageFromArray(mask.astype(np.uint8)), True))
    pieces, faces = Pieces(mask), [numbers.take(end, axis) for axis in range(3) for end in (0, -1)]
    assert sorted(pieces.sizes[1:]) == sorted(np.bincount(numbers[mask])[1:])
    reached = pieces.faces()[pieces.numbers[mask[pieces.box]]]
    assert np.array_equal(reached.T, [np.isin(numbers[mask], face) for face in faces])


def one_piece(**chosen):
    configuration = registry.find("MoSEPlanner")(1).derive(chosen, "2d")["configurations"]["2d"]
    return configuration["resampling_fn_probabilities_kwargs"].get("one_piece", [])


def test_only_single_solid_organs_of_steady_size_are_one_piece(space):
    folder = space.dataset("Dataset001_Body", dict.fromkeys(("solid", "paired", "thin", "lesion", "rare"), "liver"))
    for case, file in enumerate(sorted((folder / "labelsTr").iterdir())):
        image, labels = sitk.ReadImage(file), np.zeros((12, 24, 24), np.uint8)
        labels[1:7, 1:9, 1:9], labels[11, 0, 0] = 1, 1  # with a speck
        labels[1:5, 12:16, 1:5], labels[1:5, 12:16, 7:11] = 2, 2
        labels[:, 20, 2] = 3
        labels[1 : 2 + case, 1 : 2 + case, 12 : 13 + case] = 4
        labels[1:5, 12:16, 16:20] = 5 * (case > 0)
        (drawn := sitk.GetImageFromArray(labels)).CopyInformation(image)
        sitk.WriteImage(drawn, file)
    assert one_piece() == ["solid"]
    assert one_piece(strays="keep") == one_piece(recipe="paper") == []


def test_one_case_in_ten_with_a_second_piece_is_enough_to_keep_them(space):
    file = space.dataset("Dataset001_Liver", {"liver": "liver"}, range(10)) / "labelsTr" / "case_000.nii.gz"
    assert one_piece() == ["liver"]
    labels = sitk.ReadImage(file)
    labels[20:, 20:, :2] = 1
    sitk.WriteImage(labels, file)
    assert one_piece() == []


def test_four_cases_are_too_few_to_tell(space):
    space.dataset("Dataset001_Liver", {"liver": "liver"}, range(4))
    assert one_piece() == []


def test_our_commands_and_the_stock_one_remove_the_same_strays(trained, tmp_path, monkeypatch):
    """The network is made to see liver in a corner of its larger slices."""
    run = MoSE._run

    def with_a_stray(self, images, dense):
        masks, *rest = run(self, images, dense)
        masks[(masks[:, 0] > 0).sum((1, 2)) > 200, 0, 3:10, 3:10] = 60
        return masks, *rest

    monkeypatch.setattr(MoSE, "_run", with_a_stray)
    scan, _ = phantom(100, (16, 40, 36), (-150, 160))
    write_scan(tmp_path / "in" / "case_0000.nii.gz", scan)
    model = Model(trained.mose)
    raw = model.predict(scan, Options(keep_strays=True)).labels.voxels
    expected = raw.copy()
    expected[stray_voxels(raw, model.table.structures, ["liver", "cancer"])] = 0
    assert raw[:, :12, :6].sum() >= 10 and not expected[:, :12, :6].any() and expected.sum() > 100

    found = model.predict(scan, Options(masks=True, probabilities=True))
    assert np.array_equal(found.labels.voxels, expected) and np.array_equal(found.extras["masks"][0], expected == 1)
    assert found.volumes_ml["liver"] == pytest.approx((expected == 1).sum() * scan.grid.voxel_ml)
    assert not found.extras["probabilities"][:, raw != expected].any()
    stock_predict(trained.mose, tmp_path / "in", tmp_path / "stock")
    assert np.mean(read(tmp_path / "stock" / "case.nii.gz") != expected) < 2e-4
    for option, mask in ([], expected), (["--keep-strays"], raw):
        assert ext("predict", "-m", trained.mose, "-i", tmp_path / "in", "-o", tmp_path / "ours", *option) == 0
        assert np.array_equal(read(tmp_path / "ours" / "case.nii.gz"), mask)
