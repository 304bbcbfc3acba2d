"""What Ray starts in place of a worker: `python fork_client.py ADDRESS SCRIPT ARGUMENTS...`.

It has `fork_server.py` run the script, and lives as long as that process does. It runs without
site-packages, so it can import nothing of orch's.
"""

import json
import os
import socket
import sys


def main(address: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(address)
            server.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
            has_begun = bool(server.recv(1))
        except ConnectionError:
            has_begun = False
        if not has_begun:  # if an import has ended the server, the worker will report that error
            os.execv(sys.executable, [sys.executable, *command])
        server.recv(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
