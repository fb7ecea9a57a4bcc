"""Mix datasets by proportion or by repeats, and hold out part of one.

Needs only streamkit. It makes its own data, and leaves nothing behind.

python examples/mix_streams.py
"""

import tempfile
from collections import Counter
from pathlib import Path

import streamkit as sk


def show(title: str, dataset: sk.StreamingDataset) -> None:
    batches = [batch["source"] for batch in sk.StreamingDataLoader(dataset, batch_size=20)]
    epoch = Counter(source for batch in batches for source in batch)
    print(f"{title}: epoch {sorted(epoch.items())}, first batch {sorted(Counter(batches[0]).items())}")


with tempfile.TemporaryDirectory() as folder:
    web, books = Path(folder, "web"), Path(folder, "books")
    for out, count in ((web, 900), (books, 100)):
        with sk.MDSWriter(out, size_limit="4KB") as writer:
            for number in range(count):
                writer.write({"source": out.name, "text": f"Document {number}"})

    streams = [sk.Stream(web, proportion=0.75), sk.Stream(books, proportion=0.25)]
    show("proportion", sk.StreamingDataset(streams=streams, epoch_size=400, shuffle=True))

    streams = [sk.Stream(web, choose=300), sk.Stream(books, repeat=3)]
    show("choose and repeat", sk.StreamingDataset(streams=streams, shuffle=True))

    show("subset", sk.StreamingDataset(web, shuffle=True).subset(range(0, 900, 10)))
