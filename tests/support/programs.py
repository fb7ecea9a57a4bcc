"""SeaweedFS, Azurite and nginx on loopback. `.ci/install-servers` installs them."""

import base64
import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

from tests.support.extras import need_module, need_program
from tests.support.servers import BUCKET, Bucket, free_port, serving, share_s3_models

_SEAWEED_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]
_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        root "{folder}";
        {directives}
    }}
}}
"""


@contextlib.contextmanager
def seaweed_server():
    """A real S3 server, which checks signatures."""
    weed, s3fs = need_program("weed"), need_module("s3fs")
    share_s3_models()
    ports = {name: free_port() for name in _SEAWEED_PORTS}
    key, secret, port = "seaweed-access-key", "seaweed-secret-key", ports["s3.port"]
    user = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
        }
        flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0}
        flags |= {"s3.localSocket": f"{folder}/s3.sock", "filer.localSocket": f"{folder}/filer.sock"}
        flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 30, "volume.minFreeSpace": 0}
        command = [
            weed,
            f"-logdir={folder}",
            "server",
            *(f"-{name}={value}" for name, value in flags.items()),
        ]
        with serving(command, port, cwd=folder) as process:
            options = {"key": key, "secret": secret, "endpoint_url": f"http://127.0.0.1:{port}"}
            client, deadline = s3fs.S3FileSystem(skip_instance_cache=True, **options), time.monotonic() + 90
            while True:  # it listens before it can store
                try:
                    client.makedirs(BUCKET, exist_ok=True)
                    client.pipe_file(f"{BUCKET}/ready", b"yes")
                    break
                except OSError:
                    assert time.monotonic() < deadline, "SeaweedFS did not become ready"
                    time.sleep(0.2)
            yield Bucket(f"s3://{BUCKET}", options, port, process)


@contextlib.contextmanager
def azurite_server():
    azurite, adlfs = need_program("azurite-blob"), need_module("adlfs")
    port, key = free_port(), base64.b64encode(b"azurite-secret-account-key").decode()
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"acct:{key}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(command, port, cwd=folder, env=environment) as process,
    ):
        account = f"DefaultEndpointsProtocol=http;AccountName=acct;AccountKey={key}"
        options = {"connection_string": f"{account};BlobEndpoint=http://127.0.0.1:{port}/acct;"}
        adlfs.AzureBlobFileSystem(skip_instance_cache=True, **options).mkdir(BUCKET)
        yield Bucket(f"az://{BUCKET}", options, port, process)


@contextlib.contextmanager
def nginx_server(folder, directives="", port=None):
    """Serves `folder`. `directives` go in its server block, as in `limit_rate 10k;`."""
    nginx, port = need_program("nginx"), port or free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path .;" for kind in kinds)
    with tempfile.TemporaryDirectory() as prefix:
        config = _NGINX.format(temporary=temporary, port=port, folder=folder, directives=directives)
        Path(prefix, "nginx.conf").write_text(f"error_log stderr;{config}")
        with serving([nginx, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"], port) as process:
            yield Bucket(f"http://127.0.0.1:{port}", {}, port, process)
