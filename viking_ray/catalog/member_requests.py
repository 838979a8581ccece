"""What each operation on accounts and users takes."""

from fnmatch import fnmatchcase
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, ConfigDict, Field

from viking_ray.identity import ACCOUNT, USER, USER_AREAS
from viking_ray.request_fields import UnsupportedField
from viking_ray.requests import Count, Quota, Request

T = TypeVar("T")


def _unreserved(user: str) -> str:
    if user in USER_AREAS:
        raise ValueError(f"viking://user/{user} means the caller's own {user}. Choose another id")
    return user


AccountId = Annotated[str, Field(pattern=f"^{ACCOUNT.pattern}$")]
UserId = Annotated[str, Field(pattern=f"^{USER.pattern}$"), AfterValidator(_unreserved)]
Role = Literal["admin", "user"]
_UNSUPPORTED_USER_FIELDS = {
    "seed": UnsupportedField("Keys are random, and shown once. Leave it out, and save the key in the answer."),
    "user_config": UnsupportedField("Users have no settings. Leave it out."),
}


class Paged(Request):
    limit: Count = 1000
    page: int = Field(default=1, ge=1, le=2**31)

    def page_of(self, items: list[T]) -> list[T]:
        return items[(self.page - 1) * self.limit :][: self.limit]


class Named(Paged):
    name: str = Field(default="", max_length=200, description="A pattern such as team-*.")
    query: str = Field(default="", max_length=200, description="Part of the id.")

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.name or "*") and self.query.lower() in name.lower()


class OfAccount(Request):
    account_id: AccountId


class NewAccount(OfAccount):
    unsupported_fields: ClassVar = _UNSUPPORTED_USER_FIELDS | {
        "settings": UnsupportedField("Accounts have only a quota. Leave it out, and set that afterwards.")
    }

    admin_user_id: UserId


class SetQuota(OfAccount, Quota):
    model_config = ConfigDict(extra="ignore")  # Its fields are checked as those of any call are.


class Audit(OfAccount, Paged):
    pass


class Users(OfAccount, Named):
    ignored_fields: ClassVar = frozenset({"include_credentials"})  # Only the hashes of keys are stored.

    role: Literal[Role, ""] = ""


class OfUser(OfAccount):
    user_id: UserId


class NewKey(OfUser):
    unsupported_fields: ClassVar = _UNSUPPORTED_USER_FIELDS


class NewUser(NewKey):
    role: Role = "user"


class SetRole(OfUser):
    role: Role
