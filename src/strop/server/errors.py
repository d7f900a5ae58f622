"""Failures, in the form that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from strop.errors import StropError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, StropError):
            return ApiError(400, str(error))
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, f"{error.detail}.")
        return ApiError(500, "The server failed on this request. Its log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
