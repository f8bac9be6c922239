"""Errors in OpenAI's form."""

import contextlib
from collections.abc import Iterator
from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: Any = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns the library's refusals into errors about this parameter."""
    try:
        yield
    except ValueError as error:
        raise ApiError(str(error), param) from None
