"""What the plans ask of prediction for one-piece organs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

from torch import Tensor

from ..data.geometry import Array
from ..data.tasks import Structure
from ..files import Json
from .blending import blended, slice_deviations
from .intensities import weighed


@dataclass(frozen=True)
class OrganRules:
    """Each names the structures that it applies to."""

    one_piece: Sequence[str] = ()
    blending_mm: Mapping[str, float] = field(default_factory=dict)
    intensity_weights: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, resampling_arguments: Json) -> Self:
        """From a configuration's `resampling_fn_probabilities_kwargs`."""
        return cls(**{f.name: resampling_arguments[f.name] for f in fields(cls) if f.name in resampling_arguments})

    def refined(
        self, slabs: Iterable[Tensor], image: Array, structures: Sequence[Structure], slice_mm: float, first: int = 0
    ) -> Iterator[Tensor]:
        """Consecutive `slabs` of the logits of `image`, in which those of `structures` start at the output `first`."""
        deviations = slice_deviations(structures, self.blending_mm, slice_mm)
        slabs = blended(slabs, image, {first + index: each for index, each in deviations.items()})
        weights = (self.intensity_weights.get(structure.name) for structure in structures)
        return weighed(slabs, image, {output: each for output, each in enumerate(weights, first) if each})
