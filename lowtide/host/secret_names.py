"""The variables that settings name, since they hold secrets."""

from collections.abc import Iterator

from pydantic import BaseModel

from lowtide.dispatcher.receipts.settings import VARIABLE
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.host.web_settings import WebSettings


def secret_names(dispatcher: DispatcherSettings, web: WebSettings) -> set[str]:
    urls = [*dispatcher.receipts.notify, *(webhook.url for webhook in dispatcher.receipts.webhook)]
    return {*named_in([dispatcher, web]), *(name for url in urls for name in VARIABLE.findall(url))}


def named_in(value: object) -> Iterator[str]:
    """A setting names variables if it ends in `_env`."""
    if isinstance(value, BaseModel):
        for key, item in value:
            if key.endswith("_env"):
                yield from [item] if isinstance(item, str) else item or ()
            else:
                yield from named_in(item)
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from named_in(item)
