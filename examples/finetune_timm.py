"""Fine-tune a timm model on a folder of photos. Stop it and run it again, and it goes on where it was.

Needs timm, and photos with a subfolder for each class, as in my-flowers/rose/1.jpg. The pretrained weights
are downloaded once, unless you pass `--from-scratch`. It writes to timm-run/.

python examples/finetune_timm.py my-flowers
python examples/finetune_timm.py my-flowers --model convnext_tiny --data gs://my-bucket/flowers --out convnext
"""

import argparse
import os
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import Compose

import streamkit as sk

STEPS_PER_CHECKPOINT = 200
VALIDATION_NAMES = ("val", "validation", "valid", "dev")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", help="a folder or URL of class folders, or of train/ and val/ with those")
    parser.add_argument("--data", help="where to upload the photos (default: inside --out)")
    parser.add_argument("--model", default="resnet18", help="any name that timm knows")
    parser.add_argument("--from-scratch", action="store_true", help="start from random weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("timm-run"), help="one for each model and dataset")
    return parser.parse_args()


def upload_and_split(photos: str, data: str | Path) -> list[sk.StreamingDataset]:
    """The training and validation sets. A tenth is held out if the photos have no validation split."""
    splits = sk.convert(photos, data).samples  # once it has finished, the same upload again does nothing
    train = sk.StreamingDataset(data, split="train" if "train" in splits else None)
    if not train.classes or train.kinds.get("label") != "label" or "image" not in train.kinds:
        raise SystemExit(f"{photos} needs a subfolder of photos for each class.")
    for name in VALIDATION_NAMES:
        if name in splits:
            return [train, sk.StreamingDataset(data, split=name)]
    return train.random_split([0.9, 0.1], stratify="label")


def to_rgb(image: Image.Image) -> Image.Image:
    """timm's recipes expect three channels, which gray photos and those with transparency lack."""
    return image if image.mode == "RGB" else image.convert("RGB")


def accuracy(model: nn.Module, loader: sk.StreamingDataLoader) -> float:
    model.eval()
    with torch.no_grad():
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in loader)
    return right / loader.dataset.size


def main() -> None:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, val = upload_and_split(args.photos, args.data or args.out / "data")

    torch.manual_seed(0)
    model = timm.create_model(args.model, pretrained=not args.from_scratch, num_classes=len(train.classes))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    def loader_of(dataset: sk.StreamingDataset, is_training: bool) -> sk.StreamingDataLoader:
        # The model's own recipe, unchanged. streamkit recognises its steps, and runs them fused.
        config = timm.data.resolve_model_data_config(model)
        recipe = Compose([to_rgb, timm.data.create_transform(**config, is_training=is_training)])
        dataset = dataset.with_options(columns=["image", "label"], as_tuple=True, transform={"image": recipe})
        return sk.StreamingDataLoader(
            dataset, args.batch_size, shuffle=is_training, num_workers=args.workers, device=device
        )

    train_loader, val_loader = loader_of(train, is_training=True), loader_of(val, is_training=False)
    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": train_loader}, args.out / "last.pt"
    step = start = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step, start = saved["step"], saved["loader"]["epoch"]

    def save() -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save(state | {"step": step, "classes": train.classes}, args.out / "partial.pt")
        os.replace(args.out / "partial.pt", checkpoint)  # a kill never leaves half a checkpoint

    for epoch in range(start, args.epochs):
        train_loader.set_epoch(epoch)  # the epoch that was loaded keeps its position
        model.train()
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % STEPS_PER_CHECKPOINT == 0:
                save()
        save()
        print(f"epoch {epoch} step {step}: accuracy {accuracy(model, val_loader):.2f} on {val.size} photos")
    print(f"The model is in {checkpoint}.")


if __name__ == "__main__":
    main()
