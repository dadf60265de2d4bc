"""The job: one metered model call for an article."""

from openai import AsyncOpenAI
from pydantic import BaseModel, Field

from lowtide import current_job, typed

openai = AsyncOpenAI(api_key="set by each job")  # All jobs share its connections.


class Article(BaseModel):
    url: str
    text: str = Field(max_length=20_000)


class Summary(BaseModel):
    url: str
    text: str


@typed(handler="summarize")
async def summarize(article: Article) -> Summary:
    job = current_job()
    job.progress(note="asking the model")
    reply = await openai.with_options(**job.api.openai).chat.completions.create(
        model="gpt-5-mini",
        messages=[{"role": "user", "content": f"Summarise: {article.text}"}],
        max_completion_tokens=500,
    )
    return Summary(url=article.url, text=reply.choices[0].message.content or "")
