"""The include, exclude and ignore_dirs patterns of an import. All paths are relative to the source."""

from viking_ray.errors import InvalidArgument
from viking_ray.ingest.patterns import Patterns
from viking_ray.requests import Selection


class PathFilter:
    def __init__(self, selection: Selection) -> None:
        negations = [pattern for pattern in selection.include if pattern.startswith("!")]
        positives = [pattern for pattern in selection.include if not pattern.startswith("!")]
        ignored_directories = [name.rstrip("/") + "/" for name in selection.ignore_dirs]
        try:
            self._include = Patterns(selection.include)
            self._exclude = Patterns([*ignored_directories, *selection.exclude])
            self._hidden_names = Patterns(name for pattern in positives for name in _list_hidden_names(pattern))
            self._hidden_paths = Patterns([*filter(_list_hidden_names, positives), *negations])
            self._file_names = Patterns(pattern for pattern in positives if pattern.rpartition("/")[2].strip("*"))
        except ValueError:
            raise InvalidArgument("The patterns are too many and too long to match. Use fewer.") from None

    def is_excluded(self, path: str, is_directory: bool) -> bool:
        """True if an exclude pattern matches this entry itself. Its ancestors are not checked."""
        return bool(self._exclude.verdict(path + "/" if is_directory else path))

    def is_included(self, file_path: str) -> bool:
        return not self._include or self._include.covers(file_path)

    def rejects_file(self, file_path: str) -> bool:
        """True if the patterns drop this file or one of its ancestors."""
        return not self.is_included(file_path) or self._exclude.covers(file_path)

    def selects_hidden_directory(self, path: str) -> bool:
        """True if an include pattern names this hidden directory or a hidden ancestor, as `.github/**` does."""
        name = path.rpartition("/")[2]
        return bool(self._hidden_names.verdict(name + "/")) or self._hidden_paths.covers(path + "/")

    def selects_hidden_file(self, file_path: str, in_hidden_directory: bool) -> bool:
        """True if an include pattern selects the file despite a hidden name in file_path. `docs/**` does not."""
        if self._hidden_paths.covers(file_path):
            return True
        return not in_hidden_directory and bool(self._file_names.verdict(file_path))


def _list_hidden_names(pattern: str) -> list[str]:
    return [name for name in pattern.split("/") if name.startswith((".", "\\."))]
