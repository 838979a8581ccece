"""Errors that a caller can act on. The code and status are those of the wire protocol."""

from typing import Any


class UnknownFieldWarning(UserWarning):
    """A call that changes no data was given a field that it does not know, and ignored it."""


class VikingError(Exception):
    code, status = "INTERNAL", 500

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details

    def to_wire(self) -> dict[str, Any]:
        return {"code": self.code, "message": str(self), "details": self.details}

    @staticmethod
    def from_wire(error: dict[str, Any]) -> "VikingError":
        kind = next((kind for kind in VikingError.__subclasses__() if kind.code == error["code"]), VikingError)
        rebuilt = kind(error["message"])
        rebuilt.details = error.get("details") or {}
        return rebuilt


class InvalidArgument(VikingError):
    code, status = "INVALID_ARGUMENT", 400


class InvalidURI(VikingError):
    code, status = "INVALID_URI", 400


class SkillInvalid(VikingError):
    code, status = "SKILL_INVALID", 400


class Unauthenticated(VikingError):
    code, status = "UNAUTHENTICATED", 401


class PermissionDenied(VikingError):
    code, status = "PERMISSION_DENIED", 403


class NotFound(VikingError):
    code, status = "NOT_FOUND", 404


class AlreadyExists(VikingError):
    code, status = "ALREADY_EXISTS", 409


class Conflict(VikingError):
    code, status = "CONFLICT", 409


class FailedPrecondition(VikingError):
    """The request is sound, but the set-up must change first."""

    code, status = "FAILED_PRECONDITION", 412


class ResourceExhausted(VikingError):
    code, status = "RESOURCE_EXHAUSTED", 429


class Damaged(VikingError):
    """A stored object is missing or fails its checksum. Retrying will not help."""

    code, status = "DATA_LOSS", 500


class ProcessingError(VikingError):
    code, status = "PROCESSING_ERROR", 500


class Unimplemented(VikingError):
    code, status = "UNIMPLEMENTED", 501


class Unavailable(VikingError):
    """Storage or an actor did not answer. The same request may succeed later."""

    code, status = "UNAVAILABLE", 503


class DeadlineExceeded(VikingError):
    code, status = "DEADLINE_EXCEEDED", 504
