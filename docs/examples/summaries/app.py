"""The routes. A caller that gets 202 or 503 repeats its request, and the key finds its job."""

from contextlib import suppress
from decimal import Decimal
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from work import Article, Summary, summarize

from lowtide import AsyncClient, JobFailed, NoSuchTenant, RedisUnavailable, UsageError

app = FastAPI()
tide = AsyncClient()


@app.exception_handler(UsageError)
async def refuse(request: Request, error: UsageError) -> Response:
    return JSONResponse({"detail": str(error)}, 400)


@app.exception_handler(RedisUnavailable)
async def put_off(request: Request, error: RedisUnavailable) -> Response:
    return JSONResponse({"detail": "Try again."}, 503)


@app.post("/summaries")
async def create(
    article: Article,
    response: Response,
    customer: Annotated[str, Header()],  # In a real app, take it from the login.
    wait: float = 20,
) -> Summary | list[str]:
    try:
        job = await tide.submit(summarize, args=[article], tenant=customer, key=article.url)
        return await job.wait(timeout=min(wait, 60))
    except TimeoutError:
        response.status_code = 202
        return [reason.code for reason in await job.why()]
    except JobFailed as failure:
        raise HTTPException(502, f"The job ended as {failure.receipt.state}.") from None


@app.put("/customers/{customer}")
async def sign_up(customer: str) -> None:
    await tide.set_tenant(customer, budget={"monthly": 20}, concurrency=10)


@app.get("/customers/{customer}/bill")
async def bill(customer: str, month: str | None = None) -> dict[str, Decimal]:
    rows = await tide.spend(since=month, until=month, by="model", tenant=customer)
    return {row["model"]: row["cost"] for row in rows}


@app.delete("/customers/{customer}")
async def forget(customer: str) -> None:
    await tide.cancel(tenant=customer)
    deleted = await tide.delete(tenant=customer)
    if deleted.unended or deleted.needed:
        raise HTTPException(409, "Some jobs are still stopping, or need a person. Try again.")
    with suppress(NoSuchTenant):
        await tide.remove_tenant(customer)
