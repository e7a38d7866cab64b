"""`nnunet-ext demo`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"), help="default: demo")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
    parser.add_argument("--sam-weights", type=Path, metavar="PATH", help="default: download them once (375 MB)")


def run(arguments: Namespace) -> None:
    from ..demo import Demo
    from ..kernels.hardware import choose_device
    from ..mose.weights import locate_weights

    demo = Demo(arguments.folder, partial(print, flush=True))
    device = choose_device(arguments.device).type
    weights = str(arguments.sam_weights.resolve()) if arguments.sam_weights else "download"
    locate_weights(weights, "vit_b")  # here, where the download's progress can be seen
    for method, scores in ("MoSE", demo.mose(device, weights)), ("DoDRepNet", demo.dodrep(device)):
        print(f"{method}: Dice on unseen phantoms:", ", ".join(f"{name} {dice:.3f}" for name, dice in scores.items()))
    print(f"Overlay picture: {demo.save_picture()}")
