"""The whole job in small, in a temporary folder: files, shards, a bounded cache, and a model that learns."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from streamkit.progress import Bar
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.units import format_size
from streamkit.write.convert import convert

_PAIRS, _KINDS, _EPOCHS = 2048, 4, 3
_SHAPE = (3, 16, 16)


def _make_pairs(folder: Path) -> None:
    """Noisy copies of a few patterns of upright stripes. A pair's label says whether both show the same."""
    folder.mkdir()
    patterns = torch.rand(_KINDS, _SHAPE[-1])
    for number in Bar(range(_PAIRS), "Making pairs", leave=False, disable=None):
        first, same = number // 2 % _KINDS, number % 2
        second = first if same else (first + int(torch.randint(1, _KINDS, ()))) % _KINDS
        for name, kind in (("A", first), ("B", second)):
            image = 0.25 * patterns[kind] + 0.75 * torch.rand(_SHAPE)
            torch.save(image, folder / f"train_{name}_images_{number}.pt")
        torch.save(torch.tensor(float(same)), folder / f"train_labels_{number}.pt")


def _augmentation() -> Callable[[torch.Tensor], torch.Tensor]:
    """An ordinary torchvision recipe, which streamkit recognises and runs fused."""
    try:
        from torchvision import transforms
    except ImportError:
        print("   torchvision is not installed, so the images are normalised but not augmented")
        return lambda image: (image - 0.5) / 0.25
    recipe: Callable[[torch.Tensor], torch.Tensor] = transforms.Compose(
        [
            transforms.RandomApply([transforms.ColorJitter(0.2, 0.2, 0.2, 0.05)], p=0.8),
            transforms.RandomApply([transforms.GaussianBlur((3, 3), (0.1, 2.0))], p=0.5),
            transforms.RandomGrayscale(p=0.1),
            transforms.RandomVerticalFlip(p=0.5),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    return recipe


def run() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="streamkit-demo-", ignore_cleanup_errors=True) as name:
        files, store, cache = (Path(name, part) for part in ("files", "store", "cache"))
        print(f"1. Making {_PAIRS:,} image pairs as .pt files")
        _make_pairs(files)

        print("2. Uploading them as shards to a store on this machine")
        columns = {side: f"{{split}}_{side}_images_{{key}}.pt" for side in "AB"}
        convert(files, store, columns={**columns, "label": "{split}_labels_{key}.pt"}, shard_size="52KB")
        size = sum(path.stat().st_size for path in store.rglob("*.mds"))

        print(f"3. Streaming {format_size(size)} through a cache of {format_size(size // 4)}, and training")
        augment = _augmentation()
        dataset = StreamingDataset(
            store,
            local=cache,
            split="train",
            shuffle=True,
            cache_limit=size // 4,
            transform={"A": augment, "B": augment},
            columns=["A", "B", "label"],
            as_tuple=True,
        )
        loader = StreamingDataLoader(dataset, batch_size=64)
        try:
            _train(loader)
        finally:
            loader.close()


def _train(loader: StreamingDataLoader) -> None:
    embed = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(_SHAPE), 64), nn.ReLU(), nn.Linear(64, 16))
    optimizer = torch.optim.Adam(embed.parameters(), lr=1e-3)
    for epoch in range(1, _EPOCHS + 1):
        total = 0.0
        for a, b, label in Bar(loader, f"Epoch {epoch}", leave=False, disable=None):
            alike = 8 * (torch.cosine_similarity(embed(a), embed(b)) - 0.4)
            loss = nn.functional.binary_cross_entropy_with_logits(alike, label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        stats = loader.stats()
        print(
            f"   epoch {epoch}: loss {total / len(loader):.3f}, {format_size(stats['bytes_fetched'])} "
            f"fetched so far, {format_size(stats['cache_bytes'])} in the cache"
        )
