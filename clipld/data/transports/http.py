"""HTTP downloads that retry with backoff, and continue an interrupted body by Range."""

import logging
import re
from collections.abc import Generator, Iterator
from functools import partial
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError, SSLError
from urllib3.util import Url, make_headers, parse_url

from clipld.data.transports.base import CHUNK_BYTES, Transport
from clipld.redaction import REDACTED

TIMEOUT_SECONDS = 60
RETRY = urllib3.Retry(  # the backoffs add up to 2.5 minutes
    total=10,
    other=2,  # such as an invalid certificate
    status_forcelist=(408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524),
    backoff_factor=0.5,
    backoff_max=30,
    backoff_jitter=0.5,  # so that ranks do not retry together
    raise_on_status=False,
)
UNKNOWN_HOST_RETRY_COUNT = 3  # a host that has never responded is probably misspelled

_responsive_hosts: set[str | None] = set()


class HttpTransport(Transport):
    _etag: str | None = None

    def read_chunks(self) -> Generator[bytes]:
        try:
            url = parse_url(self.location)
        except HTTPError:  # its message quotes a part of the URL
            raise OSError("the URL is invalid; percent-encode its special characters") from None
        with _create_pool(url) as pool:
            try:
                yield from self._download_body(pool, url)
            except MaxRetryError as error:  # its message includes the query
                raise OSError(f"after retries: {_remove_queries(str(error.reason))}") from None
            except HTTPError as error:
                raise OSError(_remove_queries(str(error))) from None

    def _download_body(self, pool: urllib3.PoolManager, url: Url) -> Iterator[bytes]:
        """urllib3 retries a request only up to its headers, so the body reuses its policy."""
        retry = RETRY
        while True:
            previous_position = self.position
            with self._send_request(pool, url) as response:
                if response.status == 416 and self.position and self.size is None:
                    return
                start = self._check_response(response)
                try:
                    chunks = iter(partial(response.read1, CHUNK_BYTES), b"")
                    yield from self._skip_received(chunks, start)
                    error: Exception = ProtocolError(f"the body ended at byte {self.position:,}")
                    # Without a length, only another request tells the end from a disconnection.
                    is_last = response.chunked or self.position == previous_position
                    if self.size is None and (is_last or self.has_end_marker):
                        return
                except (ProtocolError, ReadTimeoutError, SSLError) as read_error:
                    error = read_error
            if self.position == self.size:
                return
            retry = RETRY if self.position > previous_position else retry
            (retry := retry.increment("GET", error=error)).sleep()

    def _send_request(self, pool: urllib3.PoolManager, url: Url) -> urllib3.BaseHTTPResponse:
        headers = make_headers(basic_auth=url.auth and unquote(url.auth))
        if self.position:
            headers["Range"] = f"bytes={self.position}-"
        count = None if url.netloc in _responsive_hosts else UNKNOWN_HOST_RETRY_COUNT
        response = pool.request(
            "GET",
            url._replace(auth=None).url,
            headers=headers,
            retries=RETRY.new(connect=count, read=count),
            timeout=TIMEOUT_SECONDS,
            preload_content=False,
            decode_content=False,
        )
        _responsive_hosts.add(url.netloc)
        return response

    def _check_response(self, response: urllib3.BaseHTTPResponse) -> int:
        """Return the offset of the body, which is 0 if the server ignores Range."""
        if response.status not in (200, 206):
            raise OSError(f"HTTP {response.status} {response.reason}")
        start, size, etag = 0, response.length_remaining, response.headers.get("ETag")
        if response.status == 206:
            content_range = response.headers.get("Content-Range", "")
            match = re.match(r"bytes (\d+)-\d+/(\d+)?", content_range)
            if not match or (start := int(match[1])) > self.position:
                raise OSError(f"Content-Range is {content_range!r}, expected {self.position}-")
            size = int(match[2]) if match[2] else None
        if any(old and new and old != new for old, new in ((self.size, size), (self._etag, etag))):
            raise OSError("its content changed while it was being read")
        self.size, self._etag = self.size or size, self._etag or etag
        return start


def _create_pool(url: Url) -> urllib3.PoolManager:
    """Follow the `http_proxy`, `https_proxy` and `no_proxy` environment variables."""
    if not (proxy := getproxies().get(url.scheme or "")) or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager()
    proxy_url = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = make_headers(proxy_basic_auth=proxy_url.auth and unquote(proxy_url.auth))
    return urllib3.ProxyManager(proxy_url.url, proxy_headers=headers)


def _remove_queries(text: str) -> str:
    return re.sub(r"\?\S+", f"?{REDACTED}", text)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _remove_queries(record.getMessage()), ()
    return True


# urllib3 logs the path and query of each request, retry and redirect.
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(_redact_record)
