"""The credentials and TLS settings that MLflow's own client reads, read in the same way."""

from __future__ import annotations

import base64
import configparser
import os
import ssl
from pathlib import Path

USERNAME = "MLFLOW_TRACKING_USERNAME"
PASSWORD = "MLFLOW_TRACKING_PASSWORD"
TOKEN = "MLFLOW_TRACKING_TOKEN"
_WORKSPACE = "MLFLOW_WORKSPACE"
_SERVER_CERTIFICATE = "MLFLOW_TRACKING_SERVER_CERT_PATH"
_CLIENT_CERTIFICATE = "MLFLOW_TRACKING_CLIENT_CERT_PATH"
_INSECURE = "MLFLOW_TRACKING_INSECURE_TLS"


class CredentialsError(Exception):
    """A setting can't be used. The message never holds a secret."""


class Credentials:
    def __init__(self) -> None:
        # The path is fixed now, because HOME is another folder while an embedded Ray starts.
        self._file = Path(os.path.expanduser("~/.mlflow/credentials"))

    def headers(self) -> dict[str, str]:
        """The file is read each time, so that correcting it takes effect in a live run."""
        stored = self._stored()
        user = os.environ.get(USERNAME) or stored.get(USERNAME.lower())
        password = os.environ.get(PASSWORD) or stored.get(PASSWORD.lower())
        headers = {}
        if user and password:
            pair = os.fsencode(f"{user}:{password}")
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        elif token := _header_value(TOKEN):
            headers["Authorization"] = f"Bearer {token}"
        if workspace := _header_value(_WORKSPACE):
            headers["X-MLFLOW-WORKSPACE"] = workspace
        return headers

    def _stored(self) -> dict[str, str]:
        parser = configparser.ConfigParser()
        try:
            parser.read(self._file)
            return dict(parser["mlflow"]) if "mlflow" in parser else {}
        except (configparser.Error, UnicodeError):  # their messages quote the file
            raise CredentialsError(
                f"{self._file} is not a valid INI file. In a password, write % as %%"
            ) from None


def tls_context() -> ssl.SSLContext:
    authority = os.environ.get(_SERVER_CERTIFICATE) or None
    try:
        if authority and os.path.isdir(authority):
            context = ssl.create_default_context(capath=authority)
        else:
            context = ssl.create_default_context(cafile=authority)
        if client := os.environ.get(_CLIENT_CERTIFICATE):
            context.load_cert_chain(client, password="")  # with None, OpenSSL may prompt for one
    except OSError as error:
        raise CredentialsError(
            f"{_SERVER_CERTIFICATE} or {_CLIENT_CERTIFICATE} names no usable certificate: {error}"
        ) from None
    if not authority and os.environ.get(_INSECURE, "").lower() in ("true", "1"):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _header_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise CredentialsError(f"{variable} has a character that an HTTP header can't hold")
    return value
