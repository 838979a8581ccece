"""L0 and L1 of directories.

A summary is a function of the directory's node, which holds its children's abstracts. It is what an LLM wrote of just
these children, or else extractive. So it is never stale and never a placeholder. It does not hold the directory's own
name, so a move does not change it.
"""

import heapq
import zlib
from typing import NamedTuple

from msgspec.structs import replace

from viking_ray.credential_files import classify_file_name
from viking_ray.parsing.outline import first_sentence, shorten
from viking_ray.parsing.passages import PASSAGE_BYTES
from viking_ray.secret_scanner import mask_summary
from viking_ray.store.blobs import key_of
from viking_ray.store.tree import Directory, File, Node, Written
from viking_ray.uris import Path, below_sessions

LISTED = 40
OVERVIEW_BYTES = 8000  # About 2,000 tokens.
# The files that speak for their directory, the best first.
INTRODUCTIONS = ("readme", "skill", "index", "_index", "overview", "__init__", "doc", "lib", "mod")
ENTRY_POINTS = (*INTRODUCTIONS, "main", "__main__", "cli", "app", "server", "makefile", "pyproject", "package", "cargo")


class Summary(NamedTuple):
    abstract: str
    overview: str
    gist: str  # What is embedded. It has no counts, so that one more file seldom changes it.

    @property
    def key(self) -> bytes:
        return key_of(b"summary/" + self.gist.encode())


def searchable(path: Path, node: Node) -> bool:
    """The root and `user` hold every user's space, and the directories of sessions would only repeat a transcript."""
    if isinstance(node, File):
        return _is_indexed(path[-1], node)
    return path not in ((), ("user",)) and bool(node.files or node.description) and below_sessions(path) is None


def abstract_of(node: Node) -> str:
    if isinstance(node, Directory):
        return summarise(node).abstract
    return _mask_file_summary(node, (node.written or node).abstract)


def get_listed_abstract(path: Path, node: Node) -> str:
    """`abstract_of` for a listing, which also includes credential files. Theirs is empty."""
    if isinstance(node, File) and classify_file_name(path[-1]):
        return ""
    return abstract_of(node)


def get_file_overview(file: File) -> str:
    """The LLM's overview of the file, or else its topics."""
    return _mask_file_summary(file, file.written.overview if file.written else file.topics)


def _mask_file_summary(file: File, summary: str) -> str:
    """An earlier version may have stored a summary that quotes a secret."""
    return summary if file.secret_free else mask_summary(summary)


def _is_indexed(name: str, file: File) -> bool:
    return file.indexed and not classify_file_name(name)


def _get_description(directory: Directory) -> str:
    return directory.description and mask_summary(directory.description)


def material(directory: Directory) -> list[str]:
    """What an LLM is told of a directory: its description, and a line for each of its leading children."""
    if "material" not in vars(directory):
        lines = [_get_description(directory)] if directory.description else []
        for name, node in _leading(directory):
            if isinstance(node, File):
                if not node.extractive:
                    lines.append(f"{name}: {abstract_of(node)} {get_file_overview(node)}")
            elif node.files and not (node.imported and node.imported.extractive):
                # Not its extractive abstract, which may quote an import that is kept from the LLM.
                written = written_of(node)
                abstract = mask_summary(written.abstract) if written else first_sentence(_get_description(node))
                lines.append(f"{name}/: {abstract}")
        vars(directory)["material"] = [" ".join(line.split()) for line in lines]
    return vars(directory)["material"]


def basis_of(node: Node) -> bytes:
    return node.text if isinstance(node, File) else key_of("\n".join(["directory", *material(node)]).encode())


def written_of(node: Node) -> Written | None:
    """The LLM's summary, if it is of the node as that is now."""
    return node.written if node.written and node.written.basis == basis_of(node) else None


def summary_failure(node: Node) -> bytes:
    return key_of(b"summary of " + basis_of(node))


def summarise(directory: Directory) -> Summary:
    if "summary" not in vars(directory):  # Kept on the node, which a change replaces.
        vars(directory)["summary"] = _summarise(directory)
    return vars(directory)["summary"]


def _summarise(directory: Directory) -> Summary:
    children, written = _leading(directory), written_of(directory)
    description = _get_description(directory)
    if written:
        written = replace(written, abstract=mask_summary(written.abstract), overview=mask_summary(written.overview))
    entries = [(name, node) for name, node in children if isinstance(node, File) and _stem(name) in ENTRY_POINTS]
    introductions = [
        abstract_of(node)
        for name, node in sorted(entries, key=lambda entry: ENTRY_POINTS.index(_stem(entry[0])))
        if _stem(name) in INTRODUCTIONS and (node.topics or node.size > 20) and not _is_code(abstract_of(node))
    ]
    if description:
        abstract = first_sentence(description)
    elif written:
        abstract = written.abstract
    elif introductions:
        abstract = introductions[0]
    elif len(children) == 1 and abstract_of(children[0][1]):
        abstract = abstract_of(children[0][1])
    elif children:
        abstract = shorten(f"Holds {', '.join(_label(*child) for child in children)}.")
    else:
        abstract = "An empty directory."

    lines = [description or abstract, ""]
    if written and written.overview:
        lines += [written.overview, ""]
    if entries:
        lines += ["## Entry points", "", ", ".join(name for name, _ in entries), ""]
    if children:
        lines += ["## Contents", "", f"Files: {directory.files}. Subdirectories: {directory.directories}.", ""]
    described = [f"- {_label(name, node)}: {abstract_of(node)}".rstrip(": ") for name, node in children]
    room, listed = OVERVIEW_BYTES - len("\n".join(lines).encode()), []
    for line, (_, node) in zip(described, children, strict=True):
        if isinstance(node, File) and node.topics and node.topics[:30] not in line:
            line += f" Covers: {_mask_file_summary(node, node.topics)}"
        if (room := room - len(line.encode()) - 1) > 0:
            listed.append(line)
    if unlisted := len(directory.children) - len(listed):
        listed.append(f"- and {unlisted} more")
    gist = (
        "\n".join([lines[0], *([written.overview] if written else []), *described])
        .encode()[:PASSAGE_BYTES]
        .decode(errors="ignore")
    )
    return Summary(abstract, "\n".join(lines + listed).strip(), gist)


def _leading(directory: Directory) -> list[tuple[str, Node]]:
    """Entry points, directories, then files. Of too many, an even sample by hash, which one more seldom alters."""
    if "leading" not in vars(directory):
        ranked = (
            (not (is_file := isinstance(node, File)) or _stem(name) not in ENTRY_POINTS, is_file, name, node)
            for name, node in directory.children.items()
            if not isinstance(node, File) or _is_indexed(name, node)
        )
        chosen = heapq.nsmallest(LISTED, ranked, key=lambda child: (*child[:2], zlib.crc32(child[2].encode())))
        vars(directory)["leading"] = [child[2:] for child in sorted(chosen)]
    return vars(directory)["leading"]


def _stem(name: str) -> str:
    return name.partition(".")[0].lower()


def _label(name: str, node: Node) -> str:
    return name if isinstance(node, File) else name + "/"


def _is_code(abstract: str) -> bool:
    """An index module with no comment has only its code for an abstract, which describes no directory."""
    return abstract.startswith(("from ", "import ", "export ", "pub ", "mod ", "use ", "Defines ", "#", "__", "<"))
