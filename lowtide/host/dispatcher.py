"""Putting a dispatcher together from the settings."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lowtide.base.errors import LowtideError
from lowtide.base.zones import host_zone
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.receipts.digest import Digest, Write
from lowtide.dispatcher.receipts.notify import notify_destinations
from lowtide.dispatcher.router.commands import Obey
from lowtide.host.edits import Edits
from lowtide.host.home import make_home
from lowtide.host.settings import Settings
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import Tally
from lowtide.store import Store


def make_dispatcher(
    settings: Settings,
    store: Store,
    on_receipt: Callable[[Receipt], None] | None = None,
    on_tally: Callable[[Tally], None] | None = None,
    *,
    obey: Obey | None = None,
    write_digest: Write | None = None,
) -> Dispatcher:
    """`obey` is needed where a channel grants commands, and `write_digest` for a digest."""
    with suppress(LowtideError):  # Without it, only a restart forgets how far Redis had got.
        make_home(settings.home)
    edits = settings.path and Edits(store, settings.path, settings)
    dispatcher = Dispatcher(
        store,
        settings.dispatcher,
        local_policy=settings.policy,
        timezone=settings.policy.timezone,
        home=settings.home,
        on_receipt=on_receipt,
        on_tally=on_tally,
        obey=obey,
        check_source=edits.check_source if edits else lambda *_: None,
    )

    def take_up(edited: Settings) -> None:
        dispatcher.take_up(edited.dispatcher, edited.policy)

    if edits:
        dispatcher.add_loop("settings", partial(edits.step, take_up))
    if cron := settings.dispatcher.receipts.digest:
        assert write_digest, "nothing writes the digest"
        zone = settings.policy.timezone or host_zone()
        for destination in notify_destinations(settings.dispatcher.receipts):
            dispatcher.add_digest(Digest(store, destination, cron, zone, write_digest))
    return dispatcher
