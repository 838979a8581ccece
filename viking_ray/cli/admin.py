"""`viking-ray admin`. Through a server it needs the root key or an admin's; with --data, only the store."""

from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.browsing import Client, command
from viking_ray.cli.group import main

ROLES = click.Choice(["admin", "user"])
of_account, of_user = click.argument("account_id"), click.argument("user_id")
page = click.option("--page", default=1, show_default=True, help="Of 1,000 rows.")


@main.group()
def admin() -> None:
    """Manage accounts, users, keys and quotas."""


def _key(result: Any) -> str:
    click.echo("The key is shown only now.", err=True)
    return terminal.line(result.user_key)


def _deleting(result: Any) -> str:
    return f"Deleted. Task {result.task_id} erases the data from storage.\n"


def _account(result: Any) -> str:
    quota = ", ".join(f"{name} {value:,}" for name, value in result.quota.items() if value is not None)
    lines = [f"Users        {result.user_count}", f"Stored       {result.stored_bytes:,} bytes"]
    return "".join(map(terminal.line, [*lines, f"Quota        {quota or 'none'}", *terminal.usage(result.usage)]))


@command(_key, admin)
@of_account
@click.argument("admin_user_id")
def create_account(client: Client, **fields: Any) -> Any:
    """Make an account, and print the key of its first admin."""
    return client.admin_create_account(**fields)


@command(terminal.table, admin)
@page
def accounts(client: Client, **fields: Any) -> Any:
    """List the accounts."""
    return client.admin_list_accounts(**fields)


@command(_account, admin)
@of_account
def show_account(client: Client, **fields: Any) -> Any:
    """Show an account's quota, and what it has used."""
    return client.admin_get_account(**fields)


@command(_account, admin)
@of_account
@click.option("--requests-per-second", type=float, help="On each gateway.")
@click.option("--stored-bytes", type=int)
@click.option("--daily-tokens", type=int, help="Of models, in any 24 hours.")
def set_quota(client: Client, **fields: Any) -> Any:
    """Replace an account's quota. What is left out follows the server's configuration."""
    return client.admin_set_quota(**fields)


@command(_deleting, admin)
@of_account
@click.confirmation_option(prompt="Erase the account, its users and all their data?")
def delete_account(client: Client, **fields: Any) -> Any:
    """Delete an account, and erase its data."""
    return client.admin_delete_account(**fields)


@command(_key, admin)
@of_account
@of_user
@click.option("--role", type=ROLES, default="user", show_default=True)
def add_user(client: Client, **fields: Any) -> Any:
    """Add a user, and print their key."""
    return client.admin_register_user(**fields)


@command(terminal.table, admin)
@of_account
@page
def users(client: Client, **fields: Any) -> Any:
    """List an account's users."""
    return client.admin_list_users(**fields)


@command(lambda result: f"{result.user_id} now has the role {result.role}.\n", admin)
@of_account
@of_user
@click.argument("role", type=ROLES)
def set_role(client: Client, **fields: Any) -> Any:
    """Make a user an admin, or an admin a user."""
    return client.admin_set_role(**fields)


@command(_key, admin)
@of_account
@of_user
def new_key(client: Client, **fields: Any) -> Any:
    """Print a new key for a user. The old one stops working at once."""
    return client.admin_regenerate_key(**fields)


@command(_deleting, admin)
@of_account
@of_user
@click.confirmation_option(prompt="Erase the user and all their private data?")
def remove_user(client: Client, **fields: Any) -> Any:
    """Delete a user, and erase their private data."""
    return client.admin_remove_user(**fields)


@command(terminal.table, admin)
@of_account
@page
def audit(client: Client, **fields: Any) -> Any:
    """List an account's administrative acts, newest first."""
    return client.admin_audit(**fields)
