"""Reading the examples out of the docs."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_blocks(text):
    """Each block's language and code."""
    return re.findall(r"```(\w*)\n(.*?)```", text, re.S)


def commands_in(block):
    """Bash expands the block, and runs all of it but nnU-Net's commands and ours, which are returned."""
    programs = set(re.findall(r"nnunet-ext|nnUNetv2_\w+", block))
    recorders = "".join(f"{name}() {{ printf '%s\\0' {name} \"$@\"; echo; }}\n" for name in programs)
    output = subprocess.run(["bash", "-euc", recorders + block], capture_output=True, text=True, check=True).stdout
    return [line.split("\0")[:-1] for line in output.splitlines()]
