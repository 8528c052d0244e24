"""Resumable HTTP transfers: one large file, or the byte ranges of a remote zip file."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from remotezip import PartialBuffer, RangeNotSupported, RemoteFetcher
from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt
from tqdm import tqdm
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader

from sim2real_lib.files import compute_checksum

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60  # to connect, and between two reads
MAX_ATTEMPTS = 9  # in a row, without a new byte
FIRST_DELAY_SECONDS = 0.2  # doubled after each of those attempts
MAX_DELAY_SECONDS = 120  # whatever Retry-After requests
NETWORK_ERRORS = requests.ConnectionError, requests.Timeout, HTTPError
TRANSIENT_STATUS_CODES = 408, 429, 500, 502, 503, 504


class IntegrityError(Exception):
    """The content is not the expected file. Unlike a network error, this is not retried."""


def download_file(url: str, path: Path, byte_count: int, md5: str) -> None:
    partial_path = path.with_name(f"{path.name}.partial")
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path.touch()
    retry_transfer(
        lambda: resume_download(url, partial_path, byte_count), lambda: partial_path.stat().st_size
    )
    if compute_checksum(partial_path, "md5").hex() != md5:
        partial_path.unlink()
        raise IntegrityError(f"its MD5 checksum is not {md5}, so it was deleted")
    partial_path.replace(path)


def resume_download(url: str, path: Path, byte_count: int) -> None:
    """Append to `path` until it has `byte_count` bytes."""
    if (offset := path.stat().st_size) >= byte_count:
        return
    with requests.Session() as session, request_range(session, url, offset, None) as response:
        if response.status_code != requests.codes.partial:  # the server ignored the range
            offset = 0
        remote_byte_count = offset + int(
            response.headers.get("Content-Length", byte_count - offset)
        )
        if remote_byte_count != byte_count:
            raise IntegrityError(f"it has {remote_byte_count:,} bytes, expected {byte_count:,}")
        progress = tqdm(desc=path.stem, total=byte_count, initial=offset, unit="B", unit_scale=True)
        with progress, path.open("ab" if offset else "wb") as file:
            for chunk in iter_body(response):
                if file.tell() + len(chunk) > byte_count:
                    raise IntegrityError(f"it has more than {byte_count:,} bytes")
                progress.update(file.write(chunk))
    if path.stat().st_size < byte_count:
        raise requests.ConnectionError("the connection closed before the end of the file")


class ResumingFetcher:
    """A `fetcher` for RemoteZip that continues an interrupted range from its last byte."""

    def __init__(self, url: str, session: requests.Session, **_: object) -> None:
        self.url, self.session = url, session

    def fetch(self, data_range: tuple[int, int | None], stream: bool = False) -> PartialBuffer:
        """`data_range` is the first and last offset, or (-n, None) for the last n bytes."""
        (first, last), data = data_range, bytearray()

        def fetch_remainder() -> None:
            nonlocal first, last
            with request_range(self.session, self.url, first + len(data), last) as response:
                if not (content_range := response.headers.get("Content-Range")):
                    raise RangeNotSupported
                try:
                    offset, last = RemoteFetcher.parse_range_header(content_range)
                    byte_count = last + 1 - (first := offset - len(data))
                except (ValueError, TypeError) as error:
                    raise IntegrityError(f"its Content-Range is {content_range!r}") from error
                for chunk in iter_body(response):
                    data.extend(chunk)
                    if len(data) > byte_count:
                        raise IntegrityError("the server sent more than the requested range")
            if len(data) < byte_count:
                raise requests.ConnectionError("the connection closed before the end of a range")

        retry_transfer(fetch_remainder, lambda: len(data))
        return PartialBuffer(io.BytesIO(data), first, len(data), stream=False)


@contextmanager
def request_range(
    session: requests.Session, url: str, first: int, last: int | None
) -> Iterator[requests.Response]:
    byte_range = RemoteFetcher.build_range_header(first, last)
    headers = {"Range": byte_range, "Accept-Encoding": "identity"}
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        if "html" in response.headers.get("Content-Type", ""):  # a login page has status 200
            raise IntegrityError("the server sent an HTML page instead of the archive")
        yield response


def iter_body(response: requests.Response) -> Iterator[bytes]:
    """Unlike `iter_content`, this also yields the bytes that arrived just before an error."""
    return iter(lambda: response.raw.read1(2**16, decode_content=True), b"")


def retry_transfer(transfer: Callable[[], None], count_bytes: Callable[[], int]) -> None:
    """Call `transfer` until it succeeds. A failure counts only if `count_bytes` did not grow."""

    @retry(
        retry=retry_if_exception(is_transient),
        stop=stop_after_attempt(MAX_ATTEMPTS),
        wait=compute_delay,
        before_sleep=log_retry,
        reraise=True,
    )
    def advance_transfer(previous_count: int) -> bool:
        """Return whether the transfer is complete."""
        try:
            transfer()
        except NETWORK_ERRORS:
            if count_bytes() <= previous_count:
                raise
            return False
        return True

    max_count = count_bytes()  # the count falls when a server ignores the range
    while not advance_transfer(max_count):
        max_count = count_bytes()


def is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in TRANSIENT_STATUS_CODES
    return isinstance(error, NETWORK_ERRORS)


def compute_delay(state: RetryCallState) -> float:
    delay = FIRST_DELAY_SECONDS * 2 ** (state.attempt_number - 1)
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    if response is not None and "Retry-After" in response.headers:
        with suppress(InvalidHeader):
            delay = max(delay, Retry().parse_retry_after(response.headers["Retry-After"]))
    return min(delay, MAX_DELAY_SECONDS)


def log_retry(state: RetryCallState) -> None:
    if state.outcome and state.upcoming_sleep >= 3:
        logger.warning("%s. Retrying in %.0f s.", state.outcome.exception(), state.upcoming_sleep)
