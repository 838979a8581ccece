"""The stored metadata of an import's root directory. Field names are part of the store format."""

import hashlib

from msgspec import Struct

from viking_ray.uris import Path


class Imported(Struct, frozen=True, omit_defaults=True):
    """What the root of an import remembers of it."""

    id: str
    origin: str = ""
    commit: str = ""
    guidance: str = ""  # For the LLM.
    extractive: bool = False  # Nothing below goes to an LLM.
    upload_name: str = ""  # Uploads with the same name are one source.
    ref: str = ""  # As the request gave it.
    conflicts: tuple[str, ...] = ()  # Relative paths at which the last import found an edit and a source change.
    kept_count: int = 0  # Files that the last import would have removed with confirm_removal.
    # Directories whose files were kept because they had left the source. () is the root: most files had left.
    missing_directories: tuple[Path, ...] = ()


def compute_import_mark(imported: Imported, relative_path: Path) -> str:
    """The value of File.import_mark for a file that this import stored at relative_path."""
    return hashlib.sha256("/".join((imported.id, *relative_path)).encode()).hexdigest()[:16]
