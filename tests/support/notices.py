"""A mock of AWS's and GCP's metadata services on loopback, as far as spot notices go.

It gives notice for as long as a file exists. `python notices.py FILE PORT` serves it on a test
host, so it imports nothing of ours.
"""

import json
import secrets
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def variables(cloud, port):
    """What a node's `ray start` needs, to ask the mock at that port. `cloud` is aws or gcp."""
    return {
        "ORCH_SPOT_NOTICES": cloud,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{port}",
        "GCE_METADATA_HOST": f"127.0.0.1:{port}",
    }


class Metadata(ThreadingHTTPServer):
    def __init__(self, notice, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.notice = Path(notice)
        self.tokens = set()  # clearing it expires them
        self.requests = []
        self.failure = None  # a status with which to answer everything

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, headers):
        self.requests.append((method, path))
        if self.failure:
            return self.failure, ""
        if (method, path) == ("PUT", "/latest/api/token"):
            if not 1 <= int(headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600:
                return 400, ""
            self.tokens.add(token := secrets.token_hex())
            return 200, token
        if (method, path) == ("GET", "/latest/meta-data/spot/instance-action"):
            if headers.get("X-aws-ec2-metadata-token") not in self.tokens:
                return 401, ""
            action = json.dumps({"action": "terminate", "time": "2030-01-01T00:02:00Z"})
            return (200, action) if self.notice.exists() else (404, "")
        if (method, path) == ("GET", "/computeMetadata/v1/instance/preempted"):
            if headers.get("Metadata-Flavor") != "Google":
                return 403, ""
            return 200, "TRUE" if self.notice.exists() else "FALSE"
        return 404, ""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        status, text = self.server.answer(self.command, self.path, self.headers)
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = respond

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    Metadata(sys.argv[1], int(sys.argv[2])).serve_forever()
