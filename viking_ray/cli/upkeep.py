"""The commands that look after a store. They need no Ray and no server."""

import json
import os
import secrets
import sys
from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.group import main
from viking_ray.cli.operating import as_json, on_store
from viking_ray.errors import Damaged, InvalidArgument

SHOWN = 20  # URIs for each damaged object, without --json.


@main.command()
@on_store
@as_json
@click.option(
    "--repair",
    "repair_url",
    is_flag=False,
    flag_value="",
    metavar="[URL]",
    help="Salvage what is intact into a new store at URL, and list what is lost. [the store's address + -repaired]",
)
def check(config: Any, as_json: bool, repair_url: str | None) -> None:
    """Read the whole store, and name what is damaged. It exits with 1 if anything is, or with --repair is lost."""
    from viking_ray.upkeep import checking

    click.get_current_context().meta["json"] = as_json
    if repair_url is not None:
        sys.exit(_repair_store(config, repair_url, as_json))
    objects = _existing(config.store, config.encryption)
    keyless: list[Damaged] = []
    found = [checking.check(objects, name) for name in objects.accounts(keyless)]
    found += [(0, [checking.Damage.of_account(error)]) for error in keyless]
    files, damage = sum(files for files, _ in found), [each for _, damage in found for each in damage]
    if as_json:
        report = {"ok": not damage, "files": files, "damaged": [each._asdict() for each in damage]}
        terminal.echo(json.dumps(report, ensure_ascii=False, indent=2) + "\n")
    else:
        for name, problem, uris in damage:
            shown = uris[:SHOWN] + [f"and {len(uris) - SHOWN} more; --json lists them"] * (len(uris) > SHOWN)
            terminal.echo("\n  ".join([f"{name}: {problem}", *shown]) + "\n")
        terminal.echo(f"Accounts: {len(found)}. Files: {files}. Damaged objects: {len(damage)}.\n")
    sys.exit(int(bool(damage)))


@main.command()
@on_store
def vacuum(config: Any) -> None:
    """Erase what was removed or replaced, and compact the rest, now. A server does so by itself."""
    from viking_ray.store.account import Account
    from viking_ray.store.failures import Full
    from viking_ray.upkeep.rounds import Upkeep

    (objects := _existing(config.store, config.encryption, config.read_only)).check_writable()
    objects.probe()
    damage: list[Damaged] = []

    def vacuum_account(name: str) -> None:
        count, size = (upkeep := Upkeep.alone(Account(objects, name), config.upkeep)).vacuum()
        terminal.echo(f"{name}: erased {count} objects, {size / 2**20:.1f} MiB.\n")
        damage.extend(upkeep.damage)

    names, deferred_names = objects.accounts(), list[str]()
    for name in names:
        try:
            vacuum_account(name)
        except Full:
            if name == names[-1] and not deferred_names:
                raise
            deferred_names.append(name)  # A later account's vacuum may free the space that it needs.
    for name in deferred_names:
        vacuum_account(name)
    if damage:
        raise Damaged(f"Removed text may be left in damaged objects. {damage[0]}")


@main.command()
@click.argument("url")
@on_store
def backup(config: Any, url: str) -> None:
    """Copy the store to an empty folder or fsspec URL, while writes go on. The copy is itself a store."""
    _copy(_existing(config.store, config.encryption), url, config.encryption)


@main.command()
@click.argument("url")
@on_store
def restore(config: Any, url: str) -> None:
    """Copy the backup, or any store, at URL into --data, which must be empty. Restart whatever had it open."""
    _copy(_existing(url, config.encryption), config.store, config.encryption, config.read_only)


@main.command("make-key")
@click.argument("file")
def make_key(file: str) -> None:
    """Write a new root key for encryption to FILE, which only you can read."""
    try:
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as made:
            print(secrets.token_hex(32), file=made, flush=True)
            os.fsync(made.fileno())
    except OSError as error:
        raise InvalidArgument(f"{file} cannot be made: {error.strerror}. Name a new file.") from None
    terminal.echo(f"Wrote {file}. Keep a copy apart from the store: without it, nothing can be read.\n")


@main.command("rotate-key")
@click.argument("new")
@on_store
def rotate_key(config: Any, new: str) -> None:
    """Put the store under the root key in NEW: a key file, or a .toml file with [encryption]. No data is rewritten."""
    from viking_ray.config import load_encryption
    from viking_ray.store import keys
    from viking_ray.store.objects import Objects

    (objects := Objects(config.store, config.read_only)).check_exists()
    keys.rotate(objects, _root_key(config), load_encryption(new))
    terminal.echo("Rotated. Put the new key in the configuration before the next start. Backups keep the old key.\n")


@main.command()
@click.argument("url")
@on_store
def encrypt(config: Any, url: str) -> None:
    """Copy a plain store to an empty folder or fsspec URL, encrypted under the configured key. Stop writes first."""
    root = _root_key(config)
    _copy(_existing(config.store, None), url, root)
    terminal.echo("Point data at the copy. Then delete the plain store, its backups and each machine's cache.\n")


@main.command()
@click.argument("url")
@on_store
def decrypt(config: Any, url: str) -> None:
    """Copy an encrypted store to an empty folder or fsspec URL, as a plain one."""
    _copy(_existing(config.store, _root_key(config)), url, None)


def _repair_store(config: Any, target_url: str, as_json: bool) -> int:
    """Returns the exit status."""
    from viking_ray.store import keys
    from viking_ray.store.objects import Objects
    from viking_ray.upkeep.salvaging import salvage_store

    source = keys.unlock_damaged(Objects(_place(config.store), read_only=True), config.encryption)
    target = Objects(_place(target_url or f"{source.url.rstrip('/')}-repaired"))
    file_counts, losses = salvage_store(source, target, config.encryption)
    file_count = sum(file_counts.values())
    if as_json:
        lost = [{"account": account, **loss._asdict()} for account, loss in losses]
        report = {"ok": not losses, "store": target.url, "files": file_count, "lost": lost}
        terminal.echo(json.dumps(report, ensure_ascii=False, indent=2) + "\n")
    else:
        for account, (subject, problem) in losses:
            terminal.echo(f"{subject} ({account or 'unknown account'}): {problem}\n")
        terminal.echo(
            f"Salvaged into {target.url}. Accounts: {len(file_counts)}. Files: {file_count}. Losses: {len(losses)}.\n"
            "Point data at the new store. The old one is unchanged.\n"
        )
    return int(bool(losses))


def _root_key(config: Any) -> Any:
    if not config.encryption:
        raise InvalidArgument("No root key is configured. Add an [encryption] section; see docs/encryption.md.")
    return config.encryption


def _existing(url: str, encryption: Any, read_only: bool = True) -> Any:
    from viking_ray.store import keys
    from viking_ray.store.objects import Objects

    (objects := Objects(_place(url), read_only)).check_exists()
    return keys.unlock(objects, encryption)


def _place(url: str) -> str:
    if not url or url.startswith("memory://"):
        raise InvalidArgument("That is no place to keep a store. Name a folder or an fsspec URL.")
    return url


def _copy(source: Any, target: str, encryption: Any, read_only: bool = False) -> None:
    from viking_ray.store.objects import Objects
    from viking_ray.upkeep.copying import copy

    files = copy(source, copied := Objects(_place(target), read_only), encryption)
    terminal.echo(
        f"Copied{f' to {copied.url}' * copied.local}. Accounts: {len(files)}. Files: {sum(files.values())}.\n"
    )
