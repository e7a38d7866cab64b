"""Training under real kills, full disks and races. Each run is a process, forked from a server with imports done."""

import errno
import multiprocessing
import os
import random
import resource
import signal
import time

import psutil
import pytest
import torch
from workspace import ext

from nnunet_ext.checkpoints import read_checkpoint
from nnunet_ext.errors import InputError
from nnunet_ext.files import new_folder
from nnunet_ext.trainers.validation import Validation

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["workspace", "nnunet_ext.trainers.mose", "nnunet_ext.trainers.dodrep"])


def train_process(space, method, fold="all", workers=0, file_limit=None, **options):
    os.setsid()
    os.environ.update(space.environment, nnUNet_n_proc_DA=str(workers))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    space.train(1, method, fold, **options)


def start(*arguments, **options):
    (process := FORK.Process(target=train_process, args=arguments, kwargs=options)).start()
    return process


def finish(process):
    process.join(200)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def planned(space, method, settings):
    """The folder of fold `all`."""
    space.dataset("Dataset001_Liver", {"liver": "liver"}, shape=(8, 16, 16))
    space.plan(1, method, settings)
    return space.trainer(1, method).folder.path


def stamp(file):
    return file.stat().st_mtime_ns if file.exists() else None


def assert_same_run(first, second):
    for key in "network_weights", "optimizer_state":
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    for key in "train_losses", "val_losses":
        assert first["logging"][key] == second["logging"][key]


def test_twenty_kills_at_random_moments_lose_nothing(space):
    fold = planned(space, "MoSE", "epochs=4 iterations=40 checkpoint_minutes=0")
    latest, steps, moments = fold / "checkpoint_latest.pth", [0], random.Random(0)
    for kill in range(20):
        before, process = stamp(latest), start(space, "MoSE", continue_training=True)
        if kill % 5:  # every fifth comes during start-up or preprocessing
            wait_until(lambda before=before: stamp(latest) != before)
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        assert finish(process) == -signal.SIGKILL
        steps.append(read_checkpoint(latest)["step"] if latest.exists() else 0)
    assert steps == sorted(steps) and steps[-1] > 16
    assert finish(start(space, "MoSE", continue_training=True)) == 0
    assert not list(fold.glob(".partial*"))
    interrupted = read_checkpoint(fold / "checkpoint_final.pth")
    space.configure(1, "MoSE", "checkpoint_minutes=5")
    space.train(1, "MoSE")
    assert_same_run(interrupted, read_checkpoint(fold / "checkpoint_final.pth"))


def test_sigterm_to_the_whole_group_saves_and_resumes_at_the_same_step(space):
    fold = planned(space, "DoDRep", "epochs=3 iterations=20")
    process = start(space, "DoDRep", workers=1)
    wait_until((fold / "checkpoint_best.pth").exists)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGTERM)
    assert finish(process) == 143 and workers and not psutil.wait_procs(workers, 10)[1]
    assert 20 <= read_checkpoint(fold / "checkpoint_latest.pth")["step"] < 60

    space.configure(1, "DoDRep", "epochs=9")  # --c keeps to the saved plans
    space.train(1, "DoDRep", continue_training=True)
    interrupted = read_checkpoint(fold / "checkpoint_final.pth")
    space.configure(1, "DoDRep", "epochs=3")
    space.train(1, "DoDRep")
    assert_same_run(interrupted, read_checkpoint(fold / "checkpoint_final.pth"))


def test_a_full_disk_leaves_the_last_good_checkpoint(space, capfd):
    fold = planned(space, "DoDRep", "epochs=1 iterations=9999 checkpoint_minutes=0")
    process, latest = start(space, "DoDRep"), fold / "checkpoint_latest.pth"
    wait_until(latest.exists)
    process.terminate()
    finish(process)
    good = latest.read_bytes()
    assert finish(start(space, "DoDRep", file_limit=len(good) // 2, continue_training=True)) == 1
    assert latest.read_bytes() == good and not list(fold.glob(".partial*"))


def test_a_failed_write_names_the_file_and_the_cause(space, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    planned(space, "DoDRep", "epochs=1 iterations=1")
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(OSError, match=r"checkpoint_best.pth.*No space left.*Free some"):
        space.train(1, "DoDRep")


def test_a_dead_worker_stops_the_run(space):
    fold = planned(space, "DoDRep", "epochs=1 iterations=9999 checkpoint_minutes=0")
    process = start(space, "DoDRep", workers=1)
    wait_until((fold / "checkpoint_latest.pth").exists)
    with pytest.raises(InputError, match="Another process is training"):
        space.train(1, "DoDRep")
    psutil.Process(process.pid).children()[0].kill()
    assert finish(process) == 1


def test_five_folds_at_once_share_one_preprocessing_after_a_killed_lock_holder(space):
    planned(space, "DoDRep", "epochs=1 iterations=2")
    folder = space.preprocessed / "Dataset001_Liver"
    holder = FORK.Process(target=die_while_preprocessing, args=(folder,))
    holder.start()
    assert finish(holder) == -signal.SIGKILL and list(folder.glob(".partial*"))
    assert [finish(process) for process in [start(space, "DoDRep", fold) for fold in range(5)]] == [0] * 5
    (data,) = folder.glob("DoDRep_*")
    assert len(list(data.iterdir())) == 15 and not list(folder.glob(".partial*"))
    masks = space.model(1, "DoDRep").glob("fold_*/validation/*.nii.gz")
    assert sorted(mask.name for mask in masks) == [f"case_00{number}.nii.gz" for number in range(5)]


def die_while_preprocessing(folder):
    from nnunet_ext.data.dataset import preprocessed_lock

    with preprocessed_lock(folder), new_folder(folder / "DoDRep_unfinished") as unfinished:
        (unfinished / "case_000.pkl").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_an_interrupted_merge_leaves_no_data_set(space, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    space.dataset("Dataset001_Liver", {"liver": "liver"})
    monkeypatch.setattr("nnunet_ext.data.merge.write_json", interrupt)
    assert ext("merge", 1, "-o", "Dataset002_Merged") == 130
    assert [folder.name for folder in space.raw.iterdir()] == ["Dataset001_Liver"]


def test_final_validation_resumes_case_by_case(space, monkeypatch):
    planned(space, "DoDRep", "epochs=1 iterations=2")
    space.train(1, "DoDRep")
    predicted, predict = [], Validation.predict

    def interrupted_once(self, case, probabilities):
        predicted.append(case[-1])
        if predicted == ["0", "1", "2"]:
            raise KeyboardInterrupt
        predict(self, case, probabilities)

    monkeypatch.setattr(Validation, "predict", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        space.train(1, "DoDRep", only_run_validation=True)
    space.train(1, "DoDRep", only_run_validation=True)
    assert "".join(predicted) == "012234"


@pytest.mark.parametrize(
    "fault, error, message",
    [
        (lambda images: images * torch.nan, FloatingPointError, r"At step 0 the loss is nan.*case_00"),
        (lambda images: torch.empty(2**48), InputError, "Out of memory. Lower batch_size, patch_size"),
    ],
)
def test_a_run_that_cannot_go_on_says_why(space, fault, error, message):
    fold = planned(space, "DoDRep", "epochs=1 iterations=2 checkpoint_minutes=0")
    (trainer := space.trainer(1, "DoDRep")).initialize()
    trainer.model.register_forward_pre_hook(lambda _, inputs: (fault(inputs[0]), inputs[1]))
    with pytest.raises(error, match=message):
        trainer.run_training()
    assert not list(fold.glob("checkpoint*"))


def test_workers_fit_the_cpus_of_the_job(space, monkeypatch):
    planned(space, "DoDRep", "epochs=1 iterations=2")
    monkeypatch.setenv("nnUNet_n_proc_DA", "12")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr("nnunet_ext.trainers.base.batches", lambda loader, seed, numbers, workers, pin_memory: workers)
    (trainer := space.trainer(1, "DoDRep")).initialize()
    assert trainer.get_dataloaders() == (1, 0)
    trainer.device = torch.device("cuda")
    assert trainer.get_dataloaders() == (2, 0)
