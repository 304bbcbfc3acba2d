"""A bucket on Amazon S3, or on a server that speaks its protocol."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
import botocore
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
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

_DELETE_BATCH = 1000  # keys in one request
_PARALLEL_PARTS = 4  # each is in memory
_CONNECTIONS = 32  # that are kept open; a stream makes this many requests at once


class S3Bucket:
    def __init__(self, address: Address) -> None:
        self._name = address.bucket
        try:
            self._client = _client(address)
        except (BotoCoreError, ValueError) as error:
            raise JobError(f"can't open s3://{address.bucket}: {error}") from None

    def get(
        self, key: str, offset: int, length: int | None = None, version: str | None = None
    ) -> bytes | None:
        last = offset + length - 1 if length else ""
        part = {"Range": f"bytes={offset}-{last}"} if offset or length else {}
        try:
            with _as_request_failed():
                response = self._client.get_object(Bucket=self._name, Key=key, **part)
                if version and _version(response) != version:
                    response["Body"].close()
                    raise RequestFailed("the object has changed", 412)
                return bytes(response["Body"].read())
        except RequestFailed as failure:
            if failure.status == 404:
                return None
            if failure.status == 416:  # the object ends at or before the offset
                if version:
                    raise RequestFailed("the object has become shorter", 412) from None
                return b""
            raise

    def stat(self, key: str) -> Entry | None:
        try:
            with _as_request_failed():
                response = self._client.head_object(Bucket=self._name, Key=key)
        except RequestFailed as failure:
            if failure.status == 404:
                return None
            raise
        return Entry(key, response["ContentLength"], _version(response))

    def put(self, key: str, data: Content) -> None:
        if as_file(data).seek(0, os.SEEK_END) <= PART:
            self._put(key, as_file(data).read())
            return
        with _as_request_failed():
            parts = TransferConfig(multipart_chunksize=PART, max_concurrency=_PARALLEL_PARTS)
            self._client.upload_fileobj(as_file(data), self._name, key, Config=parts)

    def put_if(self, key: str, data: bytes, version: str | None) -> str | None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            return self._put(key, data, **condition)
        except RequestFailed as failure:
            if failure.status == 412 or (failure.status == 404 and version):
                return None
            # The server has no conditional writes. The lease detects that, and warns.
            if failure.status == 501:
                return self._put(key, data)
            raise

    def scan(self, prefix: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        depth = {} if recursive else {"Delimiter": "/"}
        paginator = self._client.get_paginator("list_objects_v2")
        with _as_request_failed():
            pages = list(paginator.paginate(Bucket=self._name, Prefix=prefix, **depth))
        objects = [each for page in pages for each in page.get("Contents", [])]
        folders = [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", [])]
        return [Entry(each["Key"], each["Size"], _version(each)) for each in objects], folders

    def delete(self, keys: list[str]) -> None:
        try:
            for start in range(0, len(keys), _DELETE_BATCH):
                self._delete_batch(keys[start : start + _DELETE_BATCH])
        except RequestFailed as failure:
            if failure.status not in (400, 501):
                raise
            # Some servers lack batch deletes, or reject the checksum that comes with them.
            for key in keys:
                with _as_request_failed():
                    self._client.delete_object(Bucket=self._name, Key=key)

    def _delete_batch(self, keys: list[str]) -> None:
        objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        with _as_request_failed():
            response = self._client.delete_objects(Bucket=self._name, Delete=objects)
        for error in response.get("Errors", []):
            if error["Code"] != "NoSuchKey":
                status = 403 if error["Code"] == "AccessDenied" else None
                raise RequestFailed(f"{error['Code']} for {error['Key']}", status)

    def _put(self, key: str, data: bytes, **condition: str) -> str:
        with _as_request_failed():
            response = self._client.put_object(Bucket=self._name, Key=key, Body=data, **condition)
        return _version(response)


def _client(address: Address) -> Any:
    session = boto3.Session(region_name=address.option("region") or os.environ.get("AWS_REGION"))
    is_unsigned = address.anonymous or session.get_credentials() is None
    config = Config(
        connect_timeout=TIMEOUT,
        read_timeout=TIMEOUT,
        max_pool_connections=_CONNECTIONS,
        retries={"total_max_attempts": 1},
        signature_version=botocore.UNSIGNED if is_unsigned else None,
        defaults_mode=address.option("smart_defaults"),
        # Many servers other than Amazon's refuse the checksums that are sent by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    verify: str | bool | None
    if (address.option("tls_verify_certificates") or "").lower() in ("false", "0"):
        verify = False
    else:
        verify = address.option("tls_ca_file_path") or address.option("tls_ca_dir_path")
    return session.client("s3", endpoint_url=address.endpoint, config=config, verify=verify)


def _version(response: dict[str, Any]) -> str:
    return str(response["ETag"]).strip('"')


@contextmanager
def _as_request_failed() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        raise RequestFailed(error, status) from error
    except (BotoCoreError, HTTPError, OSError) as error:
        raise RequestFailed(error) from error
