"""Train a siamese network on image pairs, and resume it on any number of devices.

Needs the extra `lightning`, and torchvision. Without `--data` it makes its own. It writes to siamese-run/.

    python examples/train_lightning.py --devices 2
    python examples/train_lightning.py --devices 1 --epochs 4 --resume

`--data` holds `train` and `val` datasets with the columns A and B (float images, channels first), and
`label` or `labels`.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torchvision import transforms

import streamkit as sk
from streamkit.lightning import StreamingDataModule

NORMALISE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
# An ordinary Compose. streamkit recognises its steps, and runs them fused.
AUGMENT = transforms.Compose(
    [
        transforms.RandomApply([transforms.ColorJitter(0.2, 0.2, 0.2, 0.05)], p=0.8),
        transforms.RandomApply([transforms.GaussianBlur((3, 3), (0.1, 2.0))], p=0.5),
        transforms.RandomGrayscale(p=0.1),
        transforms.RandomVerticalFlip(p=0.5),
        NORMALISE,
    ]
)


def make_pairs(root: Path) -> None:
    """Noisy upright stripes, which a vertical flip keeps. The label says whether A and B match."""
    generator = torch.Generator().manual_seed(0)

    def picture(stripes: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(3, 32, 32, generator=generator)
        return 0.8 * stripes.repeat_interleave(8) + 0.2 * noise

    for split, count in (("train", 512), ("val", 128)):
        if (root / split / "index.json").exists():
            continue
        with sk.MDSWriter(root / split, size_limit="1MB") as writer:
            for number in range(count):
                first, second = torch.rand(2, 4, generator=generator)
                same = number % 2
                writer.write({"A": picture(first), "B": picture(first if same else second), "label": same})


class Siamese(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tower = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 32),
        )
        self.threshold = nn.Parameter(torch.tensor(2.0))

    def forward(self, A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
        return self.threshold - nn.functional.pairwise_distance(self.tower(A), self.tower(B))

    def training_step(self, batch, batch_idx):
        A, B, label = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(A, B), label.float().flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        A, B, label = batch
        accuracy = ((self(A, B) > 0) == label.flatten()).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a URL or a folder (default: made-up pairs)")
    parser.add_argument("--devices", type=int, default=1, help="GPUs on each node, or CPU processes")
    parser.add_argument("--nodes", type=int, default=1, help="set MASTER_ADDR, MASTER_PORT and NODE_RANK")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint, if any")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=24, help="over all devices")
    parser.add_argument("--workers", type=int, default=1, help="for each device")
    parser.add_argument(
        "--out", type=Path, default=Path("siamese-run"), help="a folder that all nodes can reach"
    )
    args = parser.parse_args()

    pl.seed_everything(0)
    gpus = torch.cuda.is_available()
    has_plural = args.data and "labels" in sk.StreamingDataset(args.data, split="train")[0]
    data = StreamingDataModule(
        args.data or args.out / "pairs",
        global_batch_size=args.batch_size,
        columns=["A", "B", "labels" if has_plural else "label"],
        as_tuple=True,
        train_transform={"A": AUGMENT, "B": AUGMENT},
        eval_transform={"A": NORMALISE, "B": NORMALISE},
        num_workers=args.workers,
        pin_memory=gpus,
    )
    trainer = pl.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=args.epochs,
        default_root_dir=args.out,
        log_every_n_steps=10,
        callbacks=[ModelCheckpoint(args.out, "latest", every_n_train_steps=10, enable_version_counter=False)],
    )
    if not args.data and trainer.is_global_zero:
        make_pairs(args.out / "pairs")
    latest = args.out / "latest.ckpt"
    trainer.fit(Siamese(), data, ckpt_path=latest if args.resume and latest.exists() else None)
    if trainer.is_global_zero and "accuracy" in trainer.callback_metrics:
        print(f"step {trainer.global_step}: accuracy {trainer.callback_metrics['accuracy']:.3f}")
    if torch.distributed.is_initialized():  # left running, gloo's threads can abort Python as it exits
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
