"""`lowtide tenant` and `lowtide token`"""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lowtide.admission.policy import Budget, Tenant
from lowtide.base.units import format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.service.tenants import NoSuchTenant, TenantInfo
from lowtide.service.views import plain

tenant = typer.Typer(no_args_is_help=True, help="Manage tenants without the settings file.")
token = typer.Typer(no_args_is_help=True, help="Manage those tenants' tokens for the API.")

Name = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")]
Money = Annotated[str | None, typer.Option(metavar="AMOUNT", help="That budget, or `none`.")]
Count = Annotated[str | None, typer.Option(metavar="N", help="That limit, or `none`.")]


@tenant.command("list")
def list_tenants(
    limit: Annotated[int, typer.Option(help="How many.")] = 100,
    after: Annotated[str | None, typer.Option(metavar="TENANT", help="Begin after this.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the tenants by name, those of the settings file too."""
    found = open_service().tenants.page(limit, after)
    if as_json:
        print_json(plain(found))
    elif found:
        _print_table(found)
    else:
        say("There are no tenants. `lowtide tenant set NAME` adds one.")
    if len(found) == limit:
        complain(f"There may be more: `lowtide tenant list --after {found[-1].name}`.")


@tenant.command()
def show(name: Name, as_json: AsJson = False) -> None:
    """Show a tenant's limits, and what it has spent."""
    _print(open_service().tenants.read(name), as_json)


@tenant.command("set")
def set_tenant(
    name: Name,
    daily: Money = None,
    monthly: Money = None,
    concurrency: Count = None,
    requests_per_minute: Count = None,
    tokens_per_minute: Count = None,
    as_json: AsJson = False,
) -> None:
    """Add a tenant, or change the limits that are given. The others stay."""
    tenants = open_service().tenants
    old: dict[str, Any] = {"budget": {}}
    with suppress(NoSuchTenant):
        old = asdict(tenants.read(name))

    def merged(before: dict[str, Any], **given: str | None) -> dict[str, Any]:
        return {key: text or before.get(key) for key, text in given.items() if text != "none"}

    limits = merged(
        old,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        tokens_per_minute=tokens_per_minute,
    )
    budget = merged(old["budget"], daily=daily, monthly=monthly)
    _print(tenants.set(name, limits | {"budget": budget}), as_json)


@tenant.command()
def remove(name: Name) -> None:
    """Remove a tenant and its tokens. Its jobs and what it has spent stay."""
    open_service().tenants.remove(name)
    say(f"Removed tenant {name} and its tokens.")


@token.command("list")
def list_tokens(name: Name, as_json: AsJson = False) -> None:
    """List a tenant's tokens, by their ids."""
    found = open_service().tenants.tokens(name)
    if as_json:
        print_json(plain(found))
    elif found:
        rows = [[each.id, ", ".join(each.handlers), ", ".join(each.providers)] for each in found]
        render(table(["ID", "HANDLERS", "PROVIDERS"], rows))
    else:
        say(f"No token was created for tenant {name}.")


@token.command()
def create(
    name: Name,
    handler: Annotated[
        list[str] | None, typer.Option(help="One that it may submit. May be repeated.")
    ] = None,
    provider: Annotated[
        list[str] | None, typer.Option(help="One that it may call through the meter. Likewise.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token for a tenant, and print it, this once."""
    made = open_service().tenants.create_token(name, handler or (), provider or ())
    if as_json:
        print_json(plain(made))
    else:
        say(made.token)
        complain(f"Its id is {made.id}. The token is not stored, so keep it now.")


@token.command()
def revoke(
    name: Name, token_id: Annotated[str, typer.Argument(metavar="ID", help="The token's id.")]
) -> None:
    """Take a token away, on every server at once."""
    open_service().tenants.revoke_token(name, token_id)
    say(f"Revoked {token_id}.")


def _print(found: TenantInfo, as_json: bool) -> None:
    if as_json:
        print_json(plain(found))
    else:
        _print_table([found])


def _print_table(tenants: list[TenantInfo]) -> None:
    render(table(["TENANT", "TODAY", "THIS MONTH", "LIMITS"], map(_row, tenants)))


def _row(found: TenantInfo) -> list[str]:
    money = [
        " of ".join(format_money(of[period]) for of in (found.spent, found.budget) if period in of)
        for period in Budget.model_fields
    ]
    counts = {name: getattr(found, name) for name in Tenant.model_fields if name != "budget"}
    notes = [f"{name} {count}" for name, count in counts.items() if count]
    notes += ["in the settings file"] * found.is_in_file + ["damaged"] * found.is_damaged
    return [found.name, *money, ", ".join(notes)]
