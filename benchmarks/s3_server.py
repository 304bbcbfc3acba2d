"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from orchestrator.errors import OrchError
from orchestrator.storage.object_store import ObjectStore

PORT, METRICS_PORT = 8333, 9327


@contextmanager
def running() -> Iterator[None]:
    """This process and its children then reach the bucket `s3://data`."""
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.port={PORT}",
                   f"-metricsPort={METRICS_PORT}", "-master.telemetry=false", "-volume.max=100",
                   "-master.volumeSizeLimitMB=1000"]  # fmt: skip
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
            try:
                _make_bucket()
                yield
            finally:
                server.kill()


def upload(folder: Path) -> str:
    uri = f"s3://data/{folder.name}"
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            ObjectStore(uri).write(path.name, file)
    return uri


def bytes_sent() -> float:
    """By the server's own count."""
    with urlopen(f"http://127.0.0.1:{METRICS_PORT}/metrics") as page:
        counts = re.findall(r"bucket_traffic_sent_bytes_total\{.*\} (\S+)", page.read().decode())
    return sum(map(float, counts))


def _make_bucket() -> None:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            boto3.client("s3").create_bucket(Bucket="data")
            return
        time.sleep(0.5)
    raise OrchError("SeaweedFS did not start within a minute.")
