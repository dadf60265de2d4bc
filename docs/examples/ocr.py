"""A remote handler for an HTTP service that takes a document and is polled for its text."""

import os

import httpx

import lowtide
from lowtide.remote import Done, Failed, NotSent, Pending, Remote


class Ocr(Remote[str]):
    def __init__(self) -> None:
        self.http = httpx.Client(
            base_url=os.environ["OCR_URL"],
            headers={"Authorization": f"Bearer {os.environ['OCR_KEY']}"},
            timeout=30,
        )

    def submit(self, key: str, /, url: str) -> Pending[str] | Done | Failed:
        try:
            reply = self.http.post("/tasks", json={"url": url}, headers={"Idempotency-Key": key})
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotSent(f"cannot connect: {error}") from error
        if reply.status_code == 400:
            return Failed(reply.text)
        return self.read(reply)

    def query(self, handle: str, /) -> Pending[str] | Done | Failed:
        return self.read(self.http.get(f"/tasks/{handle}"))

    def cancel(self, handle: str, /) -> None:
        self.http.delete(f"/tasks/{handle}").raise_for_status()

    def read(self, reply: httpx.Response) -> Pending[str] | Done | Failed:
        if reply.status_code == 429:
            raise lowtide.RateLimited(retry_after=reply.headers.get("Retry-After"))
        task = reply.raise_for_status().json()
        if task["status"] == "done":
            lowtide.report(cost=task["cost"])
            return Done(task["text"])
        if task["status"] == "failed":
            return Failed(task["error"])
        return Pending(task["id"])
