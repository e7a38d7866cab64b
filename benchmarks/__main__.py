"""Every speed and memory measurement, as Markdown tables. docs/performance.md has the results."""

import argparse

from . import datasets, evaluation, networks, scans

SECTIONS = {
    "networks": lambda: networks.main(["--compile", "forward"]),
    "real-scans": scans.real_scans,
    "long-scans": scans.long_scans,
    "outside": scans.outside_the_network,
    "formats": scans.formats,
    "exports": scans.exports,
    "precision": scans.precision,
    "fast": scans.fast_preset,
    "start-up": scans.start_up,
    "datasets": datasets.main,
    "evaluation": evaluation.main,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    for name in parser.parse_args().only:
        SECTIONS[name]()
