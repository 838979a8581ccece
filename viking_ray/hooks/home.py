"""The user's own folder: the connection, the rules, and a database of projects and of captures not yet delivered."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from viking_ray.errors import FailedPrecondition

_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS projects (slug TEXT PRIMARY KEY, identity TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS troubles (part TEXT PRIMARY KEY, error TEXT);
CREATE TABLE IF NOT EXISTS visits (url TEXT, slug TEXT, PRIMARY KEY (url, slug));
CREATE TABLE IF NOT EXISTS claims (url TEXT, slug TEXT, PRIMARY KEY (url, slug));
CREATE TABLE IF NOT EXISTS conversations (id TEXT PRIMARY KEY, session TEXT, answer BLOB, seen REAL);
CREATE TABLE IF NOT EXISTS captures (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT, kind TEXT, text TEXT, time REAL,
    folder TEXT, root TEXT, slug TEXT, checkout TEXT, refusal TEXT DEFAULT ''
);
"""


class Connection(NamedTuple):
    url: str
    api_key: str | None = None


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder).absolute()
        self.rules, self._connection = self.folder / "rules.toml", self.folder / "connection.json"

    @classmethod
    def default(cls) -> "Home":
        import platformdirs

        return cls(platformdirs.user_config_path("viking-ray"))

    def connection(self) -> Connection | None:
        """Never from the environment, which a project's settings can change."""
        if not self._connection.exists():
            return None
        with suppress(ValueError, TypeError):
            if isinstance((saved := Connection(**json.loads(self._connection.read_bytes()))).url, str):
                return saved
        raise FailedPrecondition(f"{self._connection} is damaged. Delete it, and run `viking-ray connect`.")

    def save(self, connection: Connection) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        (new := self._connection.with_suffix(".new")).touch(0o600)
        new.write_text(json.dumps(connection._asdict()))
        os.replace(new, self._connection)

    def forget(self) -> None:
        self._connection.unlink(missing_ok=True)

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        path = self.folder / "hooks.db"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            with closing(sqlite3.connect(path)) as database, database:
                database.executescript(_SCHEMA + "BEGIN IMMEDIATE;")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise FailedPrecondition(f"{path} cannot be used ({error}). Check the disk, or else delete it.") from None

    def note(self, part: str, error: str) -> None:
        """A hook has nobody to tell. "" says that all is well again."""
        with self.database() as database:
            database.execute("REPLACE INTO troubles VALUES (?, ?)", (part, error))

    def waiting(self) -> str:
        if not (self.folder / "hooks.db").exists():
            return ""
        try:
            with self.database() as database:
                counts = database.execute("SELECT count(*), refusal FROM captures GROUP BY refusal").fetchall()
                troubles = database.execute("SELECT * FROM troubles WHERE error != ''").fetchall()
        except FailedPrecondition as error:
            return str(error)
        said = [
            f"{count} captures in {self.folder} " + (f"were refused: {refusal}" if refusal else "wait for the server.")
            for count, refusal in counts
        ]
        return " ".join([*said, *(f"The last {part} failed: {error}" for part, error in troubles)])
