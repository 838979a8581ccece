"""What git knows about a working tree: its commit, its tracked files, and the files that commits deleted.

Each query returns an empty result if git is missing or cannot read the repository. The import then takes and removes
fewer files, and reports them.
"""

import os
import re
from contextlib import suppress
from pathlib import Path as LocalPath

from viking_ray import scratch
from viking_ray.errors import VikingError
from viking_ray.ingest.git import Git, open_self_contained
from viking_ray.ingest.rules import printable

COMMIT_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class Checkout:
    """The repository around `directory`, if any. Paths are relative to `directory`."""

    def __init__(self, directory: LocalPath, confined: bool, commit: str = "") -> None:
        """If `confined`, a repository that refers to files outside its own .git directory is not read.

        `commit` is the commit being imported. It defaults to HEAD; if it is given, the repository may be bare.
        """
        self._git: Git | None = None
        if commit or any(os.path.exists(ancestor / ".git") for ancestor in (directory, *directory.parents)):
            with suppress(VikingError):
                self._git = open_self_contained(directory) if confined else Git(directory, str(directory))
        self.commit = commit or self._run("rev-parse", "--verify", "HEAD^{commit}")

    def list_tracked_paths(self) -> list[str]:
        return self._list_paths("ls-files", "--cached")

    def find_deletions(self, base_commit: str) -> dict[str, str]:
        """The files that the commits in base_commit..self.commit deleted, and that self.commit does not have.

        Each maps to its new path if git detects a rename, and otherwise to "". Empty if the histories are unrelated.
        """
        if not self.commit or base_commit == self.commit or not COMMIT_ID.fullmatch(base_commit):
            return {}
        if not (merge_base := self._run("merge-base", base_commit, self.commit)):
            return {}
        diff_command, trees = ("diff-tree", "-r", "--relative"), (merge_base, self.commit, "--")
        deleted_only = ("--name-only", "--no-renames", "--diff-filter=D")
        paths = set(self._list_paths(*diff_command, *deleted_only, *trees))
        # The diff omits a file that was untracked at base_commit, then committed, then deleted.
        log_command = ("log", "--format=", "--no-show-signature", "--relative")
        logged_paths = set(self._list_paths(*log_command, *deleted_only, f"{base_commit}..{self.commit}", "--"))
        if logged_paths - paths and (current_paths := self._list_paths("ls-tree", "-r", "--name-only", self.commit)):
            paths |= logged_paths.difference(current_paths)
        deletions = dict.fromkeys(sorted(paths), "")
        if deletions:  # Each rename has three fields: its status, the old path and the new path.
            fields = self._list_paths(*diff_command, "--name-status", "--find-renames", "--diff-filter=R", *trees)
            deletions.update(zip(fields[1::3], fields[2::3], strict=True))
        return deletions

    def _list_paths(self, command: str, *arguments: str) -> list[str]:
        return _split_paths(printable(self._run(command, "-z", *arguments)))

    def _run(self, *arguments: str) -> str:
        if self._git:
            with suppress(VikingError):
                return self._git.run(*arguments)
        return ""


def list_index_paths(index_content: bytes) -> list[str]:
    """The paths in a .git/index file. It is read in an empty repository, so its own configuration has no effect."""
    with scratch.folder() as directory, suppress(VikingError):
        git = Git(LocalPath(directory), "a .git/index file", anonymous=True)
        git.run("init", "--quiet", "--bare", "--template=")
        LocalPath(directory, "index").write_bytes(index_content)
        return _split_paths(git.run("ls-files", "--cached", "-z"))
    return []


def _split_paths(output: str) -> list[str]:
    return output.split("\0")[:-1]
