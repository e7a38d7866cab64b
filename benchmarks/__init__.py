"""Speed, memory and accuracy measurements. Run from the repository's root: `python -m benchmarks --help`."""
