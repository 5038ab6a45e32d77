"""A loopback HTTP server that serves a directory, and injects a list of faults."""

import http.server
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit


@dataclass
class FileServer:
    directory: Path
    url: str = ""
    # One per request: None, a status code, "reset", "stall", or the body's fraction to send.
    faults: list = field(default_factory=list)
    supports_range: bool = True
    sends_length: bool = True
    requests: list = field(default_factory=list)  # the headers of each


@contextmanager
def serve_directory(directory):
    state, shutdown_event = FileServer(directory), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.headers)
            fault = state.faults.pop(0) if state.faults else None
            file = directory / urlsplit(self.path).path.lstrip("/")
            if fault in ("reset", "stall"):
                shutdown_event.wait(30 * (fault == "stall"))
            elif isinstance(fault, int) or not file.is_file():
                self.send_response(fault or 404)
                self.send_header("Retry-After", "7") if fault == 429 else None
                self.end_headers()
            else:
                self.send_body(file.read_bytes(), 1.0 if fault is None else fault)

        def send_body(self, data, fraction):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * state.supports_range
            self.send_response(416 if start >= len(data) else 206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            if state.sends_length:
                self.send_header("Content-Length", str(len(data) - start))
            self.end_headers()
            self.wfile.write(data[start : start + int(fraction * (len(data) - start))])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client may disconnect early
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            shutdown_event.set()
            server.shutdown()
