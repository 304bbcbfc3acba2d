"""A bucket on Google Cloud Storage, through its JSON API."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, NotFound, PreconditionFailed
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from urllib3.exceptions import HTTPError

from orchestrator.errors import JobError
from orchestrator.storage.buckets.address import Address
from orchestrator.storage.buckets.bucket import (
    PART,
    TIMEOUT,
    Content,
    Entry,
    RequestFailed,
    as_file,
)

_DELETE_BATCH = 100  # keys in one request
_NO_RETRY = {"timeout": TIMEOUT, "retry": None}
_BINARY = "application/octet-stream"


class GcsBucket:
    def __init__(self, address: Address) -> None:
        # Without this, the client follows each 404 with a request for the bucket, to label traces.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        try:
            self._client = storage.Client(
                project=None,
                credentials=AnonymousCredentials() if address.anonymous else None,
                client_options={"api_endpoint": address.endpoint},
            )
            self._bucket = self._client.bucket(address.bucket)
        except (GoogleAuthError, ValueError) as error:
            raise JobError(f"can't open gs://{address.bucket}: {error}") from None

    def get(
        self, key: str, offset: int, length: int | None = None, version: str | None = None
    ) -> bytes | None:
        part: dict[str, int | None]
        if length:
            part = {"start": offset, "end": offset + length - 1}
        else:
            part = {"start": offset or None}
        if version:
            part["if_generation_match"] = int(version)
        try:
            with _as_request_failed():
                return bytes(self._bucket.blob(key).download_as_bytes(**part, **_NO_RETRY))
        except RequestFailed as failure:
            if failure.status == 404:
                return None
            if failure.status == 416:  # the object ends at or before the offset
                return b""
            raise

    def stat(self, key: str) -> Entry | None:
        with _as_request_failed():
            blob = self._bucket.get_blob(key, **_NO_RETRY)
        return _entry(blob) if blob else None

    def put(self, key: str, data: Content) -> None:
        size = as_file(data).seek(0, os.SEEK_END)
        blob = self._bucket.blob(key, chunk_size=PART)
        with _as_request_failed():
            blob.upload_from_file(as_file(data), size=size, content_type=_BINARY, **_NO_RETRY)

    def put_if(self, key: str, data: bytes, version: str | None) -> str | None:
        blob = self._bucket.blob(key)
        generation = int(version or 0)  # 0 matches only if there is no such object
        with _as_request_failed():
            try:
                blob.upload_from_string(data, _BINARY, if_generation_match=generation, **_NO_RETRY)
            except PreconditionFailed:
                return None
        return str(blob.generation)

    def scan(self, prefix: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        delimiter = None if recursive else "/"
        with _as_request_failed():
            listing = self._bucket.list_blobs(prefix=prefix, delimiter=delimiter, **_NO_RETRY)
            objects = [_entry(blob) for blob in listing]
        return objects, sorted(listing.prefixes)

    def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _DELETE_BATCH):
            with _as_request_failed(), suppress(NotFound), self._client.batch():
                for key in keys[start : start + _DELETE_BATCH]:
                    self._bucket.delete_blob(key, **_NO_RETRY)


def _entry(blob: Any) -> Entry:
    return Entry(blob.name, blob.size, str(blob.generation))


@contextmanager
def _as_request_failed() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        raise RequestFailed(error, error.code) from error
    except (GoogleAuthError, DataCorruption, HTTPError, OSError) as error:
        raise RequestFailed(error) from error
