"""Failures in the shapes that OpenAI's and Anthropic's clients expect."""

from http import HTTPStatus
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from draftline_client import InvalidRequestError, UnavailableError

_ANTHROPIC_KINDS: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "invalid_request_error",
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.METHOD_NOT_ALLOWED: "invalid_request_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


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
    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        return {
            "type": "error",
            "error": {"type": _ANTHROPIC_KINDS.get(self.status, "api_error"), "message": str(self)},
        }


class NotBuilt(ValueError):
    """Raised while a body is validated, which adds the path to the field."""

    def __init__(self, name: str) -> None:
        self.name = name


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
    text = problem["msg"]
    if isinstance(cause := problem.get("ctx", {}).get("error"), NotBuilt):
        path, text = [*path, cause.name], "this parameter is not supported"
    return ApiError(f"{'.'.join(path) or 'the body'}: {text}", ".".join(path) or None)
