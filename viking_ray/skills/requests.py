"""What the operations on skills take."""

from typing import ClassVar, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from viking_ray import limits, requests
from viking_ray.request_fields import FieldCheck
from viking_ray.skills.manifest import FIELDS


class Rooted(requests.Request):
    target_uri: str = Field(default="", description="viking://~/skills, or viking://agent/skills for the shared ones.")


class ListSkills(Rooted):
    node_limit: requests.Count = 1000


class Skill(Rooted):
    name: str


class GetSkill(Skill):
    include_content: bool = False
    include_files: bool = True
    level: requests.Level | None = Field(default=None, description="Only the abstract (0), overview (1) or text (2).")


class FindSkills(Rooted):
    query: str
    limit: requests.Hits = 10
    score_threshold: float = 0
    level: requests.Levels = Field(default=[])


class SkillSource(Rooted, requests.Uploading):
    model_config = ConfigDict(str_max_length=limits.SKILL_BYTES)

    data: str | dict[str, JsonValue] | None = Field(
        default=None, description="The text of SKILL.md, {name, description, content}, or an MCP tool's definition."
    )
    path: str = Field(default="", description="A source, as for an import.")

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if sum(map(bool, (self.data, self.upload, self.path))) > 1:
            raise ValueError("data, temp_file_id and path each name a source. Give one of them")
        return self


class ValidateSkill(SkillSource):
    ignored_fields: ClassVar = frozenset({"source_path", "skill_dir_name"})

    strict: bool = Field(default=False, description="Count every departure from the specification as an error.")


class AddSkill(SkillSource, requests.Waiting):
    ignored_fields: ClassVar = frozenset({"source_metadata"})  # The client's own note of where it found the skill.

    list_only: bool = Field(default=False, description="Store nothing, and name the skills that the source holds.")
    skills: requests.Strings = Field(default=[], description="Take only the skills of these names.")

    @model_validator(mode="after")
    def _check_data_keys(self) -> Self:
        """An MCP tool's definition may have any keys, and so may an answer of get_skill that is sent back."""
        if isinstance(self.data, dict) and not self.data.keys() & {"inputSchema", "input_schema", "skill_md_uri"}:
            known_names = [*FIELDS, "content"]
            accepted_names = {name.replace("_", "-") for name in known_names}
            unknown_names = [
                name for name, value in self.data.items() if value and name.replace("_", "-") not in accepted_names
            ]
            if unknown_names:
                FieldCheck(changes_data=True).report_unknown(unknown_names, known_names)
        return self


class UpdateSkill(AddSkill):
    name: str = Field(max_length=limits.NAME_BYTES)
    from_source: bool = Field(default=False, description="Fetch it again from the repository that it came from.")

    @model_validator(mode="after")
    def _check_from_source(self) -> Self:
        if self.from_source and (self.data or self.upload or self.path):
            raise ValueError("from_source fetches the skill again, so it takes no data, temp_file_id or path")
        return self
