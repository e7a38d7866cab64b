"""Pictures of what a MoSE model has learned: its experts, how evenly it uses them, and the shape maps of a scan."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..errors import InputError
from ..files import new_folder
from .model import Model, Options
from .sources import find_sources

_SHOWN_EXPERTS, _SHOWN_SLICES = 32, 6


@torch.inference_mode()
def inspect(model: Model, scan: Path | None, output: Path) -> list[str]:
    """Draw the model's first fold. Usage and shape maps depend on a `scan`. Returns the names of the files."""
    model.select_tasks(Options(shape_map=True))
    network = model.segmenter.networks[0]
    experts = network.experts.dictionary.T.unflatten(1, (network.experts.side, -1)).cpu()
    figures, ranking, order = {}, experts.flatten(1).norm(dim=1), "largest"
    with new_folder(output) as folder:
        if scan is not None:
            sources = [s for s in find_sources(scan, model.stored.channels) if not s.skipped]
            if not sources or sources[0].error:
                raise InputError(f"{scan}: {sources[0].error if sources else 'There is no scan here for this model.'}")
            image = torch.from_numpy(model.prepare(sources[0].read(), Options()).image)
            places = torch.linspace(0, image.shape[1] - 1, _SHOWN_SLICES + 2)[1:-1].round().long().unique()
            slices = image[:, places].transpose(0, 1)
            masks, shapes, usage = (part.cpu() for part in network(slices.to(model.device), everything=True))
            ranking, order, first = usage / len(slices), "most used", int(network.background)
            figures["usage.png"] = _usage(ranking)
            figures["shape_maps.png"] = _shape_maps(slices, shapes[:, first:], masks[:, first:], list(model.labels))
        figures["experts.png"] = _experts(experts, ranking.argsort(descending=True)[:_SHOWN_EXPERTS], order)
        for name, figure in figures.items():
            figure.savefig(folder / name)
    return sorted(figures)


def _experts(experts: Tensor, shown: Tensor, order: str) -> Figure:
    figure, limit = Figure((12, 6.8), layout="constrained"), float(experts[shown].abs().quantile(0.995))
    figure.suptitle(f"The {len(shown)} {order} of {len(experts)} shape experts (red positive, blue negative)")
    for place, index in enumerate(shown.tolist(), 1):
        axes = figure.add_subplot(4, 8, place, title=str(index), xticks=[], yticks=[])
        axes.imshow(experts[index].numpy(), "RdBu_r", vmin=-limit, vmax=limit)
    return figure


def _usage(usage: Tensor) -> Figure:
    figure, variation = Figure((8, 4), layout="constrained"), float(usage.std(correction=0) / usage.mean())
    title = f"Usage on this scan (coefficient of variation {variation:.2f})"
    axes = figure.add_subplot(title=title, xlabel="experts, most used first", ylabel="mean absolute code")
    axes.stairs(usage.sort(descending=True).values.numpy(), fill=True)
    return figure


def _shape_maps(slices: Tensor, shapes: Tensor, masks: Tensor, names: list[str]) -> Figure:
    figure = Figure((2.2 * len(slices), 2.2 * len(names) + 0.4), layout="constrained")
    figure.suptitle("Shape maps (orange) and SAM's outlines (cyan)")
    for structure, row in enumerate(figure.subplots(len(names), len(slices), squeeze=False)):
        row[0].set_ylabel(names[structure], parse_math=False)
        for axes, image, shape, mask in zip(row, slices[:, 0], shapes[:, structure], masks[:, structure]):
            axes.imshow(image.numpy(), "gray")
            axes.imshow(np.ones(shape.shape), "autumn", vmin=0, vmax=2, alpha=0.6 * shape.sigmoid().numpy())
            if mask.max() > 0 > mask.min():
                axes.contour(mask.numpy(), [0], colors="cyan", linewidths=0.8)
            axes.set(xticks=[], yticks=[])
    return figure
