"""A text classifier under Hugging Face's Trainer. Run it again, on any number of processes, and it goes on.

Needs the extra `huggingface`. It makes its own data, downloads no model, and writes to trainer-run/.

torchrun --nproc-per-node 2 examples/train_huggingface.py --epochs 1
python examples/train_huggingface.py --epochs 2
"""

import argparse
import os
import random
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, ByT5Tokenizer, TrainingArguments

import streamkit as sk
from streamkit.huggingface import StreamingTrainer

GLOBAL_BATCH = 32
WORDS = [["dull", "weak", "slow"], ["great", "superb", "moving"]]

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", type=Path, default=Path("trainer-run"))
args = parser.parse_args()

settings = TrainingArguments(
    args.out,
    num_train_epochs=args.epochs,
    per_device_train_batch_size=GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", 1)),
    learning_rate=3e-3,
    save_steps=10,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)

with settings.main_process_first():
    for split, count in {"train": 640, "val": 101}.items():
        if not (args.out / "reviews" / split / "index.json").exists():
            rng = random.Random(split)
            with sk.MDSWriter(args.out / "reviews" / split, size_limit="4KB") as writer:
                for label in rng.choices([0, 1], k=count):
                    writer.write({"text": " ".join(rng.choices(WORDS[label], k=3)), "label": label})

# Neither needs a download. With a real model, take both from `from_pretrained`.
tokenizer = ByT5Tokenizer()
small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
torch.manual_seed(0)
model = BertForSequenceClassification(BertConfig(vocab_size=len(tokenizer), **small))


def tokenize(sample):
    return {**tokenizer(sample["text"]), "label": sample["label"]}


def accuracy(outputs):
    right = outputs.predictions.argmax(1) == outputs.label_ids
    return {"accuracy": right.mean(), "samples": len(right)}


trainer = StreamingTrainer(
    model,
    settings,
    train_dataset=sk.StreamingDataset(args.out / "reviews", split="train", transform=tokenize),
    eval_dataset=sk.StreamingDataset(args.out / "reviews", split="val", transform=tokenize),
    processing_class=tokenizer,  # pads each batch
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=any(args.out.glob("checkpoint-*")))
metrics = trainer.evaluate()
if trainer.is_world_process_zero():
    step, count = trainer.state.global_step, metrics["eval_samples"]
    print(f"step {step}: accuracy {metrics['eval_accuracy']:.2f} on {count} samples")
trainer.accelerator.end_training()
