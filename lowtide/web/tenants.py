"""The API's routes for tenants and their tokens. All are for operators."""

from fastapi import Response

from lowtide.service.tenants import NewToken, TokenInfo
from lowtide.web import schemas
from lowtide.web.api import Limit, new_router
from lowtide.web.guard import Served
from lowtide.web.responses import json_reply

router = new_router()


@router.get("/tenants", response_model=list[schemas.Tenant])
def find_tenants(service: Served, limit: Limit = 100, after: str | None = None) -> Response:
    """For operators. By name; `after` is the last name of the page before."""
    return json_reply(service.tenants.page(limit, after))


@router.get("/tenants/{name}", response_model=schemas.Tenant)
def read_tenant(service: Served, name: str) -> Response:
    """For operators. Its limits, and what it has spent."""
    return json_reply(service.tenants.read(name))


@router.put("/tenants/{name}", response_model=schemas.Tenant)
def set_tenant(service: Served, name: str, given: schemas.Limits) -> Response:
    """For operators. Add it, or replace all of its limits."""
    return json_reply(service.tenants.set(name, given))


@router.delete("/tenants/{name}", response_model=dict[str, str])
def remove_tenant(service: Served, name: str) -> Response:
    """For operators. Its tokens go too. Its jobs and what it has spent stay."""
    service.tenants.remove(name)
    return json_reply({"name": name})


@router.get("/tenants/{name}/tokens", response_model=list[TokenInfo])
def find_tokens(service: Served, name: str) -> Response:
    """For operators. Their ids and rights."""
    return json_reply(service.tenants.tokens(name))


@router.post("/tenants/{name}/tokens", status_code=201, response_model=NewToken)
def create_token(service: Served, name: str, given: schemas.Rights) -> Response:
    """For operators. Only this reply has the `token`."""
    return json_reply(service.tenants.create_token(name, given.handlers, given.providers), 201)


@router.delete("/tenants/{name}/tokens/{token_id}", response_model=dict[str, str])
def revoke_token(service: Served, name: str, token_id: str) -> Response:
    """For operators. Once this has answered, no server takes it."""
    service.tenants.revoke_token(name, token_id)
    return json_reply({"id": token_id})
