"""Plain PyTorch under torchrun. Run it again, on any number of processes, and it goes on where it was.

Needs only streamkit, and must be started by torchrun. It makes its own data, and writes to torchrun-run/.

torchrun --nproc-per-node 2 examples/train_torchrun.py --epochs 1
torchrun --nproc-per-node 1 examples/train_torchrun.py --epochs 2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import streamkit as sk

GLOBAL_BATCH = 48

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", type=Path, default=Path("torchrun-run"))
args = parser.parse_args()

gpus = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus else "gloo")
first = dist.get_rank() == 0

if first and not (args.out / "data/index.json").exists():
    with sk.MDSWriter(args.out / "data", size_limit="8KB") as writer:
        for x in torch.randn(1200, 8):
            writer.write({"x": x, "y": x.sum(0, keepdim=True)})
dist.barrier()

dataset = sk.StreamingDataset(args.out / "data", shuffle=True)
loader = sk.StreamingDataLoader(dataset, batch_size=GLOBAL_BATCH // dist.get_world_size())
model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, args.out / "latest.pt"
step = start = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    step, start = saved["step"], saved["loader"]["epoch"]

for epoch in range(start, args.epochs):
    loader.set_epoch(epoch)  # the epoch that was loaded keeps its position
    for batch in loader:
        loss = (model(batch["x"].to(device)) - batch["y"].to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if first and step % 10 == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"step": step}, args.out / "partial.pt")
            os.replace(args.out / "partial.pt", checkpoint)  # a kill never leaves half a checkpoint
            print(f"epoch {epoch} step {step} loss {loss.item():.4f}")

dist.destroy_process_group()
