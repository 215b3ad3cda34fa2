"""Failures in the shape that OpenAI's clients expect."""

from http import HTTPStatus
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from draftline_client import InvalidRequestError, UnavailableError


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = HTTPStatus.BAD_REQUEST, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        # A crowd that kept its connections while it waits could use up the process's files.
        return {"Retry-After": "1", "Connection": "close"} if self.status == HTTPStatus.SERVICE_UNAVAILABLE else {}

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _first_problem(error)
        case HTTPException():
            return ApiError(error.detail, status=error.status_code)
        case InvalidRequestError():
            return ApiError(str(error))
        case UnavailableError():
            return ApiError(str(error), status=HTTPStatus.SERVICE_UNAVAILABLE)
    return ApiError(str(error), status=HTTPStatus.INTERNAL_SERVER_ERROR)


def _first_problem(error: ValidationError) -> ApiError:
    # A union reports once for each of its members; the one that got furthest says most.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [str(step) for step in problem["loc"] if step != "str" and "[" not in str(step)]
    text = "this parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
    return ApiError(f"{'.'.join(path) or 'the body'}: {text}", ".".join(path) or None)
