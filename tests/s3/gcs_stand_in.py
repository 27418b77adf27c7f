"""A stand-in for Google Cloud Storage's XML API, made of MinIO and the ways in which the two differ."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_ABSENT = b"<Error><Code>NoSuchKey</Code></Error>"


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {"Range": self.headers["Range"]} if "Range" in self.headers else {}
        if self.headers.get("x-goog-if-generation-match") == "0":
            headers["If-None-Match"] = "*"
        is_absent = self.command == "DELETE" and "?" not in self.path and self.ask("HEAD", b"", {})[0] == 404
        status, headers, reply = self.ask(self.command, body, headers)
        if is_absent and status == 204:
            status, headers, reply = 404, [("Content-Length", len(_ABSENT))], _ABSENT
        self.send_response_only(status)
        for name, value in [*headers, ("x-goog-generation", 1)]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    def ask(self, method, body, headers):
        minio, (path, mark, query) = self.server.minio, self.path.partition("?")
        target = quote(unquote(path)) + mark + query
        request = AWSRequest(method, f"http://127.0.0.1:{minio.port}{target}", headers, body)
        keys = Credentials(minio.environment["AWS_ACCESS_KEY_ID"], minio.environment["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
        with closing(HTTPConnection("127.0.0.1", minio.port, timeout=30)) as connection:
            connection.request(method, target, body, dict(request.headers))
            reply = connection.getresponse()
            return (
                reply.status,
                [one for one in reply.getheaders() if one[0] != "Transfer-Encoding"],
                reply.read(),
            )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def gcs_stand_in(minio):
    """Yields the variables with which a client reaches MinIO's bucket as `gs://`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.minio = minio
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {
                "GOOGLE_BASE_URL": f"http://127.0.0.1:{server.server_port}",
                "GOOGLE_BEARER_TOKEN": "unchecked",
            }
        finally:
            server.shutdown()
