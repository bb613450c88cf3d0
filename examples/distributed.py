"""Data-parallel training. Run with: torchrun --nproc-per-node=2 examples/distributed.py

It runs on the CPU, or where there are GPUs on one for each process.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_cudnnrnn as cr


def main() -> None:
    on_gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())  # each process draws its own data; the weights are broadcast

    model = DistributedDataParallel(cr.LSTM(1, 32, proj_size=1, device=device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(101):
        x = torch.randn(20, 16, 1, device=device)
        loss = (model(x)[0][1:] - x[:-1]).square().mean()  # learn to echo the previous input
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step:3} loss {loss.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
