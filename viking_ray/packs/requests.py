"""What each operation on packs takes."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from viking_ray.request_fields import UnsupportedField
from viking_ray.requests import At, Request, Uploading, Waiting


class Backup(Request):
    unsupported_fields: ClassVar = {
        "wait": UnsupportedField("The pack is the answer's body. Leave it out.", default=True),
        "max_part_size": UnsupportedField("A pack is one file. Export its subdirectories one by one."),
    }

    include_vectors: bool = Field(default=False, description="Refused: vectors are made again by an import.")
    to: str = Field(default="", description="Refused: the pack is the answer's body.")


class Export(Backup, At):
    pass


class Restore(Uploading, Waiting):
    unsupported_fields: ClassVar = {
        "vectorize": UnsupportedField("Every file is embedded. Leave it out.", default=True)
    }

    file_path: str = Field(default="", description="On the server, for a caller on its machine without keys.")
    on_conflict: Literal["fail", "overwrite", "skip"] | None = None
    force: bool = Field(default=False, description="Short for on_conflict overwrite.")
    vector_mode: Literal["auto", "recompute", "require"] = Field(default="auto", description="require is refused.")
    user_id: str = Field(default="", description="Of a pack with several users, the one whose space becomes yours.")

    @model_validator(mode="after")
    def _check_contradictions(self) -> Self:
        if self.force and self.policy != "overwrite":
            raise ValueError(f"force means overwrite, but on_conflict is {self.on_conflict}. Give one of them")
        if self.upload and self.file_path:
            raise ValueError("temp_file_id and file_path name two packs. Give one of them")
        return self

    @property
    def policy(self) -> str:
        return self.on_conflict or ("overwrite" if self.force else "fail")


class Import(Restore):
    parent: str
