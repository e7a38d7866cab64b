import json
import os
import signal

import psutil
import pytest
import torch
import torch.distributed as dist
from comparing import relative_error
from test_survival import FORK, finish, wait_until
from workspace import ext

from nnunet_ext.checkpoints import read_checkpoint

STEPS = 3


def gradients(space, number, method, samples):
    """For some `samples` of each fixed batch: each step's gradient, and then the validation Dice."""
    (trainer := space.trainer(number, method)).on_train_start()
    trainer.on_train_epoch_start()
    generator, patch, results = torch.Generator().manual_seed(1), trainer.configuration_manager.patch_size, []
    for _ in range(STEPS):
        data = torch.rand(3, 1, *patch, generator=generator)
        values = torch.tensor([1, 1, 2 if method == "DoDRep" else 0]).view(3, *[1] * (1 + len(patch)))
        keys = ["Liver_case_000", "Liver_case_001", "Spleen_case_005"]
        batch = {"data": data[samples], "target": ((data > 0.6) * values)[samples], "keys": keys[samples]}
        trainer.train_step(batch)
        results.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad]))
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        trainer.on_validation_epoch_end([trainer.validation_step(batch)])
    return results, trainer.logger.get_value("dice_per_class_or_region", 0)


def rank_process(rank, space, number, method):
    os.environ.update(space.environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{space.root}/store", rank=rank, world_size=2)
    torch.save(gradients(space, number, method, [slice(0, 2), slice(2, 3)][rank]), space.root / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture
def two_tasks(space):
    space.dataset("Dataset001_Liver", {"liver": "liver"})
    space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, range(5, 10))
    assert ext("merge", 1, 2, "-o", "Dataset003_Both") == 0
    return space


@pytest.mark.parametrize(
    "number, method, settings", [(1, "MoSE", "warmup_steps=2 penalty_weight=1"), (3, "DoDRep", "")]
)
def test_two_processes_get_the_gradients_of_one_on_the_joined_batch(two_tasks, number, method, settings):
    two_tasks.plan(number, method, f"epochs=1 iterations=9 precision=float32 optimizer=sgd {settings}")
    processes = [FORK.Process(target=rank_process, args=(rank, two_tasks, number, method)) for rank in range(2)]
    for process in processes:
        process.start()
    assert list(map(finish, processes)) == [0, 0]
    expected, expected_dice = gradients(two_tasks, number, method, slice(None))
    for rank in range(2):
        found, dice = torch.load(two_tasks.root / f"{rank}.pt")
        assert max(map(relative_error, found, expected)) < 2e-3
        assert dice == pytest.approx(expected_dice, abs=1e-3)


def test_torchrun_trains_and_validates_across_two_nodes(two_tasks):
    from nnunetv2.run.run_training import find_free_network_port

    two_tasks.plan(3, "DoDRep", "epochs=2 iterations=2")
    meeting = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", find_free_network_port()
    training = "-m", "nnunetv2.run.run_training", 3, "3d_fullres", 0, "-tr", "DoDRepTrainer", "-p", "DoDRepPlans"
    options = {"env": {"GLOO_SOCKET_IFNAME": "lo"}}
    nodes = [
        two_tasks.command("torchrun", *meeting, "--node-rank", n, *training, "-device", "cpu", **options)
        for n in range(2)
    ]
    outputs = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert [output.count("predicting") for output in outputs] == [1, 1]
    summary = json.loads((two_tasks.model(3, "DoDRep") / "fold_0/validation/summary.json").read_text())
    assert len(summary["metric_per_case"]) == 2


def spawned_rank(rank, space):
    os.environ.update(space.environment, GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{space.root}/store", rank=rank, world_size=2)
    space.trainer(3, "DoDRep").run_training()


def launcher(space):
    """Starts its processes as nnU-Net's -num_gpus does."""
    os.setsid()
    torch.multiprocessing.start_processes(spawned_rank, (space,), nprocs=2, start_method="fork")


def test_sigterm_saves_although_it_ends_the_launcher(two_tasks):
    two_tasks.plan(3, "DoDRep", "epochs=999 iterations=2")
    fold = two_tasks.trainer(3, "DoDRep").folder.path
    (process := FORK.Process(target=launcher, args=(two_tasks,))).start()
    wait_until((fold / "checkpoint_best.pth").exists)
    ranks = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGTERM)
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))
    assert 2 <= read_checkpoint(fold / "checkpoint_latest.pth")["step"] < 50
