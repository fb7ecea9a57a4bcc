"""Two hosts on loopback, each of which takes its share as the manual says."""

import json
import os
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import tensorflow as tf

import streamkit as sk
from tests.frameworks.runner import exit_code, start
from tests.support.servers import free_port


def _shares_of(host):
    """Runs `host(rank)` in two processes, and checks that together they had one epoch, batch by batch."""
    with sk.MDSWriter("data", size_limit="1KB") as writer:
        for number in range(24):
            writer.write({"id": np.int32(number)})
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    hosts = [start(lambda n: Path(f"{n}.json").write_text(json.dumps(host(n))), rank) for rank in range(2)]
    assert [exit_code(pid) for pid in hosts] == [0, 0]
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    alone = sk.StreamingDataLoader(sk.StreamingDataset("data", shuffle=True), 8)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [
        sorted(batch["id"].tolist()) for batch in alone
    ]


def check_jax_hosts_share_each_batch():
    address = f"127.0.0.1:{free_port()}"

    def host(rank):
        jax.config.update("jax_cpu_collectives_implementation", None)  # gloo would leave loopback
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        mesh = jax.make_mesh((jax.device_count(),), ("data",))
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
        loader = sk.StreamingDataLoader(
            sk.StreamingDataset("data", shuffle=True),
            4,
            drop_last=True,
            batch_format="numpy",
            batch_transform=lambda batch: jax.make_array_from_process_local_data(sharding, batch),
        )
        batches = [batch["id"] for batch in loader]
        assert {batch.shape for batch in batches} == {(8,)}
        mine = [batch.addressable_data(0).tolist() for batch in batches]
        jax.distributed.shutdown()
        return mine

    _shares_of(host)


def check_a_look_on_one_jax_host_is_noticed():
    address = f"127.0.0.1:{free_port()}"
    with sk.MDSWriter("data") as writer:
        for number in range(64):
            writer.write({"id": number})

    def host(rank):
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        loader = sk.StreamingDataLoader(sk.StreamingDataset("data", shuffle=True), 4)
        try:
            list(islice(loader, 1 - rank)), list(loader)
        except sk.StateError as error:
            Path("error").write_text(str(error))
        jax.distributed.shutdown()

    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    assert [exit_code(pid) for pid in [start(host, rank) for rank in range(2)]] == [0, 0]
    assert "set_epoch" in Path("error").read_text()


def check_tensorflow_workers_share_each_batch():
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}

    def share(context):
        world = sk.World(context.input_pipeline_id, context.num_input_pipelines)
        dataset = sk.StreamingDataset("data", shuffle=True, world=world)
        return sk.StreamingDataLoader(dataset, context.get_per_replica_batch_size(8)).to_tf_dataset()

    def host(rank):
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        strategy = tf.distribute.MultiWorkerMirroredStrategy()

        def own(batches):
            return [strategy.experimental_local_results(b["id"])[0].numpy().tolist() for b in batches]

        mine = own(strategy.distribute_datasets_from_function(share))
        # The strategy's other way divides a dataset by itself, and must not drop any of a share.
        again = strategy.experimental_distribute_dataset(share(tf.distribute.InputContext(2, rank, 2)))
        assert [n for batch in own(again) for n in batch] == [n for batch in mine for n in batch]
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), None)  # neither leaves before the other
        return mine

    _shares_of(host)
