"""Who is calling: the tokens of the fleet, and the one that a server makes for itself."""

import logging
import secrets
import threading
from contextlib import suppress
from pathlib import Path

from starlette.concurrency import run_in_threadpool

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.host.home import make_home
from lowtide.host.web_settings import WebSettings
from lowtide.service.tokens import TOKEN, Grant, digest_of, find_grant, read_configured
from lowtide.store import Store
from lowtide.web.responses import UNAVAILABLE

TOKEN_FILE = "web-token"

_OWN_OPERATOR = Grant(name="operator", role="operator")
logger = logging.getLogger(__name__)


class Tokens:
    """Where the settings name no operator, one token is made and kept in `home`."""

    def __init__(self, settings: WebSettings, home: Path, store: Store) -> None:
        self._store = store
        self._configured = {grant.digest: grant for grant in read_configured(settings).values()}
        self.made: str | None = None
        if not any(grant.role == "operator" for grant in self._configured.values()):
            self.made = _keep_in(home / TOKEN_FILE)
        self.link_code = secrets.token_urlsafe(24)
        self._redeeming = threading.Lock()

    def redeem(self, code: str) -> str | None:
        """The token that was made. A code works once, since its link stays in the history."""
        with self._redeeming:
            if digest_of(code) != digest_of(self.link_code):
                return None
            self.link_code = secrets.token_urlsafe(24)
            return self.made

    async def identify(self, token: str) -> Grant | None:
        """Raises while Redis cannot say, so that no outage revives a token."""
        if not TOKEN.fullmatch(token):
            return None
        digest = digest_of(token)
        if self.made and digest == digest_of(self.made):
            return _OWN_OPERATOR
        configured = self._configured.get(digest)
        try:
            return await run_in_threadpool(find_grant, self._store, digest, configured)
        except LowtideError as error:
            is_operator = configured and configured.role == "operator"
            raise RedisUnavailable(str(error) if is_operator else UNAVAILABLE) from error

    def warn_of_unapplied(self) -> None:
        with suppress(LowtideError):
            for digest, grant in self._configured.items():
                if not find_grant(self._store, str(digest), grant):
                    logger.warning("web.tokens.%s does not work until `lowtide apply`.", grant.name)


def _keep_in(file: Path) -> str:
    with suppress(OSError, ValueError):
        if TOKEN.fullmatch(kept := file.read_text(encoding="ascii").strip()):
            return kept
    token = secrets.token_urlsafe(24)
    try:
        make_home(file.parent)
        file.touch(mode=0o600)
        file.chmod(0o600)
        file.write_text(f"{token}\n", encoding="ascii")
    except (OSError, LowtideError) as error:
        logger.warning("The page's token cannot be kept, and lasts for this run only: %s", error)
    return token
