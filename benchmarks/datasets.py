"""How merging and planning grow with the number of tasks and cases."""

import shutil

from nnunet_ext.data.phantoms import write_phantom_dataset

from .common import print_header, print_row
from .workspace import PREPROCESSED, RAW, run

_CASES_PER_TASK, _FIRST, _MERGED = 40, 800, "Dataset899_Many"


def main() -> None:
    print_header("tasks", "cases of 48 x 96 x 96", "merge, s", "plan, s")
    for tasks in 5, 15, 30:
        for task in range(tasks):
            if not (folder := RAW / f"Dataset{_FIRST + task}_Task{task}").exists():
                seeds = range(task * _CASES_PER_TASK, (task + 1) * _CASES_PER_TASK)
                write_phantom_dataset(folder, {"organ": "liver", "tumour": "liver_tumour"}, seeds, (48, 96, 96))
        for parent in RAW, PREPROCESSED:
            shutil.rmtree(parent / _MERGED, ignore_errors=True)
        merge = run("nnunet-ext", "merge", *range(_FIRST, _FIRST + tasks), "-o", _MERGED)
        plan = run("nnUNetv2_plan_experiment", "-d", _MERGED[7:10], "-pl", "DoDRepPlanner")
        print_row([tasks, tasks * _CASES_PER_TASK, merge.seconds, plan.seconds])
