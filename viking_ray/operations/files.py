"""The operations on files and directories."""

from collections.abc import Callable
from typing import NamedTuple

from viking_ray import requests
from viking_ray.catalog import arranging, listing, reading, writing
from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations
from viking_ray.results import Page
from viking_ray.skills import sharing


class Download(NamedTuple):
    name: str
    content: bytes


class Files(Operations):
    async def grep(self, who: Identity, request: requests.Grep) -> Json:
        """The lines that match a regular expression."""
        return await self._searcher(who.account).grep(who, request)

    async def glob(self, who: Identity, request: requests.Glob) -> Json:
        """The entries whose path matches a pattern."""
        return await self._read(who, listing.glob, request)

    async def ls(self, who: Identity, request: requests.Ls) -> Page:
        """A directory's entries, directories first."""
        return await self._read(who, listing.ls, request)

    async def tree(self, who: Identity, request: requests.Tree) -> Page:
        """Everything below a directory, depth first."""
        return await self._read(who, listing.tree, request)

    async def stat(self, who: Identity, request: requests.At) -> Json:
        """An entry's size, time and kind."""
        return await self._read(who, reading.stat, request)

    async def attrs(self, who: Identity, request: requests.At) -> Json:
        """An entry's tags."""
        return await self._read(who, reading.attrs, request)

    async def read(self, who: Identity, request: requests.Read) -> str | Json:
        """L2: a file's text. Offset and limit count lines."""
        return await self._read(who, reading.read, request)

    async def download(self, who: Identity, request: requests.At) -> Download:
        """A file's original bytes."""
        return Download(*await self._read(who, reading.download, request))

    async def abstract(self, who: Identity, request: requests.At) -> str:
        """L0: one sentence on what a directory holds."""
        return (await self._read(who, reading.summary, request)).abstract

    async def overview(self, who: Identity, request: requests.At) -> str:
        """L1: a directory's structure, key points and entry points."""
        return (await self._read(who, reading.summary, request)).overview

    async def write(self, who: Identity, request: requests.Write) -> Json:
        """Create, replace or append to a file. It can be read and found by keyword at once."""
        result = await self._change(who.account, writing.write, who, self._quota, request)
        return result | await self._indexed(who, result["uri"], request)

    async def batch_write(self, who: Identity, request: requests.BatchWrite) -> Json:
        """Write several files, all or none."""
        result = await self._change(who.account, writing.batch_write, who, self._quota, request)
        return result | await self._indexed(who, result["root_uri"], request)

    async def mkdir(self, who: Identity, request: requests.Mkdir) -> Json:
        """Make a directory and its parents. A description becomes its abstract."""
        return await self._commit(who, arranging.mkdir, request)

    async def rm(self, who: Identity, request: requests.Remove) -> Json:
        """Remove a file or a subtree."""
        return await self._commit(who, arranging.rm, request)

    async def mv(self, who: Identity, request: requests.Move) -> Json:
        """Move a file or a subtree."""
        return await self._transfer(who, arranging.mv, request)

    async def cp(self, who: Identity, request: requests.Copy) -> Json:
        """Copy a file or a subtree."""
        return await self._transfer(who, arranging.cp, request)

    async def set_tags(self, who: Identity, request: requests.SetTags) -> Json:
        """Replace, add to or clear an entry's tags."""
        return await self._commit(who, arranging.set_tags, request)

    async def _transfer(self, who: Identity, plan: Callable[..., Json], request: requests.Move) -> Json:
        if not sharing.shares(who, request):
            return await self._commit(who, plan, request)
        reasons = await self.hosts.worker.call(who.account, sharing.search, who, request)
        return await self._commit(who, sharing.transfer, plan, request, reasons)
