"""Two real processes on loopback match one process on the whole batch."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from building import native
from cases import SAMPLES, Model, assert_same, dynamic_axes, model_arguments, resized
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_cudnnrnn as cr


def train(model, arguments, scale):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (scale * sum(result.square().sum() for result in model(**arguments))).backward()
        optimizer.step()
    return [w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters()]


def sharded(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model.layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class HandWritten(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = cr.Recurrent(torch.nn.GRUCell(3, 4)).double()

    def forward(self, x):
        return self.layer(x)


def one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for case in SAMPLES.values():
        whole = model_arguments(resized(case, 5, 4))
        axes = {
            name: list(a.keys())[list(a.values()).index("batch")]
            for name, a in dynamic_axes(case, whole).items()
        }
        half = {name: tensor.detach().chunk(2, axes[name])[rank] for name, tensor in whole.items()}
        expected = train(Model(case.layer()), whole, 0.5)
        for wrap in (DistributedDataParallel, sharded):
            assert_same(train(wrap(Model(case.layer())), half, 1), expected)
    x = torch.randn(5, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    warnings.filterwarnings("error", "scan runs this step")
    expected = train(HandWritten(), {"x": x}, 0.5)
    for wrap in (DistributedDataParallel, sharded):
        assert_same(train(wrap(HandWritten()), {"x": x.chunk(2, 1)[rank]}, 1), expected)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.slow
def test_the_torchrun_example_learns():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(
        [*command, native.ROOT / "examples/distributed.py"], text=True, env=environment
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2
