"""Notifications through Apprise: one destination for each URL in `[receipts] notify`."""

import logging
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError, missing_extra
from lowtide.base.text import digest, first_bytes, one_line
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.receipts.delivery import TIMEOUT_S, DeliveryError, Message, call_back
from lowtide.dispatcher.receipts.settings import VARIABLE, ReceiptSettings, fill_in
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import Ended, Event, Held, Started

_TONE_OF_STATE = {"succeeded": "success", "failed": "failure"}
_WECOM_MOST_BYTES = 2048

logger = logging.getLogger(__name__)


def notify_destinations(settings: ReceiptSettings) -> list["NotifyDestination"]:
    """Raises UsageError for a URL that cannot work. No message ever quotes a URL."""
    urls = dict.fromkeys(settings.notify)
    return [NotifyDestination(written, settings.notified_on) for written in urls]


class NotifyDestination:
    def __init__(self, written: str, on: Collection[str]) -> None:
        url = fill_in(written, "notify")
        scheme = found[1].lower() if (found := re.match(r"(\w{1,20})://", url)) else "url"
        # Named after what the settings say, so that mending a variable keeps what is undelivered.
        variable = VARIABLE.fullmatch(written)
        self.name = f"notify:{variable[1] if variable else f'{scheme}-{digest(written)[:6]}'}"
        self._on = on
        self._service = _service_for(url, scheme, self.name)

    def ready(self) -> bool:
        return True

    def compose(self, event: Event) -> Message | None:
        if wording.is_quiet(event) or (isinstance(event, Started | Ended) and event.is_tallied):
            return None
        if isinstance(event, Held):
            held = event.reason
            step = "To raise it" if held.code == "budget" else "Once that is mended"
            lines = [one_line(held.detail, 400), f"Its jobs wait. {step}, run: {held.fix}"]
            return _message(
                f"on hold (needs you): {Scope.parse(str(held.scope)).label}", lines, "failure"
            )
        if isinstance(event, Started) and "start" in self._on:
            return _message(f"started: {one_line(event.title)}", [f"job {event.job_id}"], "info")
        if isinstance(event, Tally) and "end" in self._on:
            total = sum(event.counts.values())
            tone = "success" if event.counts.get("succeeded") == total else "warning"
            lines = [wording.tally(event), *[f"batch {event.batch}"] * bool(event.batch)]
            return _message(f"a batch of {total} jobs has ended", lines, tone)
        if isinstance(event, Ended) and "end" in self._on:
            receipt = event.receipt
            lines = [
                *wording.explanation(receipt),
                *([f"in {one_line(path)}"] if (path := receipt.details.get("workspace")) else []),
                ", ".join([*wording.figures(receipt), f"job {receipt.job_id}"]),
            ]
            title = f"{wording.outcome(receipt)}: {one_line(receipt.title)}"
            return _message(title, lines, _TONE_OF_STATE.get(receipt.state, "warning"))
        return None

    def send_test(self) -> None:
        self.send(_message("lowtide", ["job receipts arrive here"], "info"))

    def send(self, message: Message) -> None:
        if type(self._service).__name__ in ("NotifyDingTalk", "NotifyWeComBot"):
            _send_and_read_errcode(self._service, f"{message['title']}\n{message['body']}")
            return
        import apprise

        result = apprise.Apprise(self._service).notify(
            message["body"],
            message["title"],
            notify_type=message["tone"],
            body_format=apprise.NotifyFormat.TEXT,
            interpret_escapes=False,
            timeout=TIMEOUT_S,
        )
        if not result:
            # Apprise's own words may hold the URL, so only a status code is passed on.
            said = " ".join(entry.message for entry in result.logs())
            status = re.search(r"(?:error=|failed: )(\d{3})\b", said)
            cause = f"answered HTTP {status[1]}" if status else "was not reached, or refused"
            raise DeliveryError(f"{self._service.service_name} {cause}. Check its URL.")


def _message(title: str, lines: list[str], tone: str) -> Message:
    return {"title": wording.defuse(title), "body": wording.defuse("\n".join(lines)), "tone": tone}


def _service_for(url: str, scheme: str, name: str) -> Any:
    try:
        import apprise
    except ImportError:
        raise missing_extra("Sending notifications", "notify") from None
    logging.getLogger("apprise").propagate = False  # its warnings may quote a secret
    if scheme == "wecom":
        raise UsageError(
            "receipts.notify: wecom:// sends through PushPlus, a third party. "
            "Write wecombot://KEY for a WeCom bot, or pushplus:// if you mean PushPlus."
        )
    if (service := apprise.Apprise.instantiate(url)) is None:
        raise UsageError(
            f"receipts.notify: {name} is no URL that Apprise knows. "
            "Write it like ntfys://HOST/TOPIC, tgram://BOT_TOKEN/CHAT_ID or feishu://TOKEN."
        )
    if (
        scheme in ("bark", "ntfy")
        and not service.secure
        and getattr(service, "mode", "") != "cloud"
    ):
        logger.warning("%s is plain HTTP. Write %ss:// to encrypt it.", name, scheme)
    return service


def _send_and_read_errcode(bot: Any, text: str) -> None:
    """DingTalk and WeCom refuse a message with HTTP 200, which Apprise would count as sent."""
    import httpx

    payload: dict[str, Any] = {"msgtype": "text", "text": {"content": text}}
    if hasattr(bot, "api_url"):
        url = httpx.URL(bot.api_url)
        payload["text"]["content"] = first_bytes(text, _WECOM_MOST_BYTES)
    else:
        url = httpx.URL(bot.notify_url.format(token=bot.token))
        payload["at"] = {"atMobiles": bot.targets, "isAtAll": False}
        if bot.secret:
            timestamp, signature = bot.get_signature()
            url = url.copy_merge_params({"timestamp": timestamp, "sign": unquote(signature)})
    answer = call_back(bot.service_name, str(url), json=payload)
    if not (isinstance(answer, dict) and "errcode" in answer):
        raise DeliveryError(f"{bot.service_name} was not reached. Check its URL.")
    if code := answer["errcode"]:
        reason = one_line(str(answer.get("errmsg", "")))
        raise DeliveryError(f"{bot.service_name} refused the message: errcode {code}, {reason}")
