"""Templates into pages. Each page carries its style and its script, and may load nothing else."""

import base64
import hashlib
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse

from lowtide.admission.reasons import CODES
from lowtide.admission.scope import Scope
from lowtide.base.units import format_duration, format_money
from lowtide.web.terminal import colored

_FOLDER = Path(__file__).parent / "templates"
_STYLE = (_FOLDER / "page.css").read_text(encoding="utf-8")
_SCRIPT = '"use strict";\n' + "\n".join(
    (_FOLDER / f"{name}.js").read_text(encoding="utf-8") for name in ("morph", "refresh", "actions")
)


def _hash_of(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# Should escaping ever fail, a job's text still could not run, or send anything anywhere.
_CONTENT_POLICY = (
    f"default-src 'none'; style-src {_hash_of(_STYLE)}; script-src {_hash_of(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@jinja2.pass_context
def _clock(context: jinja2.runtime.Context, moment: datetime) -> str:
    local, today = moment.astimezone(context["zone"]), context["now"].astimezone(context["zone"])
    days = abs((local.date() - today.date()).days)
    return f"{local:{'' if not days else '%a ' if days < 6 else '%Y-%m-%d '}%H:%M}"


@jinja2.pass_context
def _distance(context: jinja2.runtime.Context, moment: datetime) -> str:
    now = context["now"]
    if abs(moment - now).total_seconds() < 1:
        return "now"
    length = format_duration(abs(moment - now))
    return f"in {length}" if moment > now else f"{length} ago"


def _rounded(amount: Decimal) -> str:
    """For sums. One that is under a cent keeps its digits, so that it does not pass for nothing."""
    return f"{amount:,.2f}" if amount >= Decimal("0.01") else format_money(amount)


def _out_of(spent: Decimal, limit: Decimal | None) -> str:
    """With all its digits if the limit has more than two, or if it would pass for the limit."""
    if limit is not None and (limit != round(limit, 2) or limit == round(spent, 2)):
        return format_money(spent)
    return _rounded(spent)


def _limit(amount: Decimal) -> str:
    return _rounded(amount) if amount == round(amount, 2) else format_money(amount)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"style": Markup(_STYLE), "script": Markup(_SCRIPT)}
_TEMPLATES.globals["REASON_TONES"] = {name: code.tone for name, code in CODES.items()}
_TEMPLATES.filters |= {
    "clock": _clock,
    "colored": colored,
    "distance": _distance,
    "duration": format_duration,
    "label": lambda scope: Scope.parse(scope).label,
    "limit": _limit,
    "money": format_money,
    "out_of": _out_of,
    "pair": lambda value: (value, value),
    "rounded": _rounded,
    "number": "{:,}".format,
    "words": lambda code: code.replace("_", " "),
    "sentence": lambda text: text[:1].upper() + text[1:],
}


def render(template: str, code: int = 200, /, *, zone: tzinfo = UTC, **values: Any) -> HTMLResponse:
    page = _TEMPLATES.get_template(template).render(zone=zone, **values)
    headers = {"Content-Security-Policy": _CONTENT_POLICY}
    return HTMLResponse(page.encode(errors="replace"), code, headers)
