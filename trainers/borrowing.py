"""Showing each task patches without its structures, which its own CT scans may be too short to hold.

A task that never saw the chest would take the heart for its organ, and one that saw its organ in every patch would
find it in every patch.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from scipy import ndimage
from torch import Tensor

from nnunet_ext.data.levels import possible_range
from nnunet_ext.data.survey import CaseFacts, Survey
from nnunet_ext.files import Json

from .batches import PatchLoader

_WHOLE_PATCH = 0.4  # of the borrowings


class Stretch(NamedTuple):
    """Consecutive axial slices of a case. `start` and `stop` are shares of its length."""

    case: str
    start: float
    stop: float
    towards_head: bool
    """From the structures of the task that may borrow it."""


class Lender:
    """The `stretches` of all cases that are sure to lack the structures of the task with the `own` cases.

    The `chance` of borrowing one is `most`, times the share of its own and the others' slices that they make up.
    """

    def __init__(self, cases: Survey, own: set[str], patch_mm: float, most: float) -> None:
        shares = possible_range([(cases[case].lung_shares, range(*cases[case].labelled_slices)) for case in own])
        self.stretches, self.weights = list[Stretch](), list[float]()
        for case, facts in cases.items():
            slices, peers = len(facts.lung_shares), len(own) if case in own else len(cases) - len(own)
            for run, towards_head in _short_ends(facts, patch_mm) if case in own else _outside(facts, *shares):
                self.stretches.append(Stretch(case, run.start / slices, run.stop / slices, towards_head))
                self.weights.append((run.stop - run.start) / slices / peers)
        self.chance = most * min(1, sum(self.weights))


def _short_ends(facts: CaseFacts, patch_mm: float) -> Iterator[tuple[slice, bool]]:
    """The slices below and above all labels, unless there are enough to fill a patch anyway."""
    start, stop = facts.labelled_slices
    for run, towards_head in (slice(0, start), False), (slice(stop, len(facts.lung_shares)), True):
        if stop and 0 < (run.stop - run.start) * facts.spacing[0] < patch_mm:
            yield run, towards_head


def _outside(facts: CaseFacts, least: float, most: float) -> Iterator[tuple[slice, bool]]:
    shares = np.array(facts.lung_shares)
    for outside, towards_head in (shares < least, False), (shares > most, True):
        for (run,) in ndimage.find_objects(ndimage.label(outside)[0]):
            yield run, towards_head


class BorrowingLoader(PatchLoader):
    """Slides a patch on into a stretch from its case's entry in `lenders`, wholly or in part.

    With whole patches alone, the network would learn to miss an organ's end in any scan with much lung.
    """

    def __init__(self, *args: Any, lenders: Mapping[str, Lender], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.lenders = lenders

    def generate_train_batch(self) -> Json:
        batch: Json = super().generate_train_batch()
        for case, image, labels in zip(batch["keys"], batch["data"], batch["target"]):
            if (lender := self.lenders.get(case)) and random.random() < lender.chance:
                self._splice(random.choices(lender.stretches, lender.weights)[0], image, labels)
        return batch

    def _splice(self, stretch: Stretch, image: Tensor, labels: Tensor) -> None:
        source, (depth, *plane) = self._data.load_case(stretch.case)[0], image.shape[1:]
        start, stop = int(np.ceil(stretch.start * source.shape[1])), int(stretch.stop * source.shape[1])
        count = depth if random.random() < _WHOLE_PATCH else random.randint(1, depth)
        if (taken := min(stop - start, count)) > 0:
            first = random.randint(start, stop - taken)
            corner = [random.randint(*sorted((0, whole - side))) for whole, side in zip(source.shape[2:], plane)]
            box = [[first, first + taken], *([low, low + side] for low, side in zip(corner, plane))]
            slices = np.pad(np.arange(taken), (0, count - taken), "reflect")  # there and back, if they are too few
            end, shift = (slice(depth - count, None), -count) if stretch.towards_head else (slice(count), count)
            image[:], labels[:] = image.roll(shift, 1), labels.roll(shift, 1)
            image[:, end], labels[:, end] = torch.from_numpy(crop_and_pad_nd(source, box, 0)[:, slices]), 0
