"""What is checked before a body is believed: who sends it, and its type and size."""

import asyncio
import ipaddress
import secrets
from dataclasses import dataclass

from starlette.requests import Request as HttpRequest

from jaxgen.server.errors import ApiError

PATIENCE_SECONDS = 60
"""For a client that has stopped sending its request, or reading its reply."""
_PRIVATE_DOMAINS = ("localhost", "internal")
"""Nobody can register a name in these. A container calls its host host.docker.internal."""


@dataclass(frozen=True)
class Guard:
    api_key: str | None
    is_local: bool
    """The server listens on loopback."""
    largest_body: int

    def check_sender(self, http: HttpRequest) -> None:
        if self.api_key is not None:
            scheme, _, key = http.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
                raise ApiError(message, status=401, code="invalid_api_key")
        elif self.is_local and not _cannot_be_rebound(http.headers.get("host", "localhost")):
            raise ApiError(
                "Without an API key this server answers only to localhost, *.internal or an IP "
                "address, since a web page can point any other name at it. Use one of those, or "
                "start it with --api-key.",
                status=403,
            )

    async def body(self, http: HttpRequest) -> bytes:
        # A web page can send the other types anywhere, with no CORS check, but not without an
        # Origin. Other clients may label JSON as they like, as `curl -d` does.
        kind = http.headers.get("content-type", "").split(";")[0].strip().lower()
        if "origin" in http.headers and kind != "application/json":
            raise ApiError("Send the body as Content-Type: application/json.", status=415)
        self._check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for part in http.stream():
                    body += part
                    self._check_size(len(body))
        except TimeoutError:
            raise ApiError(f"The body took over {PATIENCE_SECONDS} s.", status=408) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.largest_body:
            raise ApiError(
                f"The body may have {self.largest_body:,} bytes at most. Shorten it, or start the "
                "server with a larger --largest-body.",
                status=413,
            )


def _cannot_be_rebound(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower().rpartition(".")[2] in _PRIVATE_DOMAINS
    return True
