"""The URLs and environment variables of mosaicml-streaming's users, as our addresses and options.

A storage option always wins over a variable.
"""

import os
import re
from importlib.util import find_spec
from typing import Any

from streamkit.errors import ConfigError
from streamkit.stores.redact import redact

_AZURE_SIGN_INS = {"account_key", "anon", "client_id", "connection_string", "credential", "sas_token"}


def databricks_path(address: str) -> str:
    """Where a Databricks cluster mounts `dbfs:/path`. Any other address comes back as it is."""
    match = re.fullmatch(r"dbfs:/(?!/)(.*)", address, re.I)
    if not match:
        return address
    path = f"/{match[1]}" if match[1].startswith("Volumes/") else f"/dbfs/{match[1]}"
    if "DATABRICKS_RUNTIME_VERSION" not in os.environ:
        raise ConfigError(
            f"{address} is reached through {path}, which only a Databricks cluster has. Run there, copy the "
            f"data to a bucket, or give an fsspec driver the URL dbfs:///{match[1]} and its options."
        )
    return path


def s3_options(address: str, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with those that mosaic's environment variables for S3 stand for."""
    found: dict[str, Any] = {}
    if "endpoint_url" not in (options.get("client_kwargs") or {}):
        found["endpoint_url"] = os.environ.get("S3_ENDPOINT_URL")
    paid = {name.strip() for name in os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(",")}
    found["requester_pays"] = address.split("/")[2] in paid
    acl = os.environ.get("S3_CANNED_ACL")
    if acl:
        found["s3_additional_kwargs"] = {"ACL": acl}
    return {name: value for name, value in found.items() if value} | options


def gcs_hmac_keys(options: dict[str, Any]) -> dict[str, str] | None:
    """The keys for Cloud Storage's S3 interface, unless gcsfs was asked for or is all that there is."""
    key, secret = os.environ.get("GCS_KEY"), os.environ.get("GCS_SECRET")
    if key and secret and not options.keys() & {"token", "project"} and find_spec("s3fs"):
        return {"key": key, "secret": secret}
    return None


def azure_place(address: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An address and options for adlfs, from one of mosaic's Azure URLs.

    mosaic writes to `azure://CONTAINER/path`, but reads `azure://ACCOUNT.blob.../CONTAINER/path`.
    """
    scheme, _, path = address.partition("://")
    if scheme not in ("azure", "azure-dl"):
        return address, options
    account = options.get("account_name") or os.environ.get("AZURE_ACCOUNT_NAME")
    host, _, below = path.partition("/")
    # No container has a dot in its name.
    if re.match(r"\w+\.", host) or (scheme == "azure" and host == account):
        container, _, below = below.partition("/")
        if not container:
            raise ConfigError(f"{redact(address)} names an account but no container. Add /CONTAINER/path.")
        account = options.get("account_name") or host.partition(".")[0]
        address = f"az://{container}@{account}.blob.core.windows.net/{below}"
    else:
        address = f"az://{path}"
    found = {"account_name": account}
    if not options.keys() & _AZURE_SIGN_INS:
        found["account_key"] = os.environ.get("AZURE_ACCOUNT_ACCESS_KEY")
    return address, {name: value for name, value in found.items() if value} | options
