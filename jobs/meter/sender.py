"""Who makes a model call, and what they are told if the provider's reply does not come."""

from typing import NamedTuple

from lowtide.admission.reasons import CODES
from lowtide.base.errors import LowtideError
from lowtide.jobs.meter.call import Payer, Refused
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.wire.interface import WireFormat
from lowtide.jobs.meter.wire.reply import Reply


class NoReply(LowtideError):
    """The provider could not be reached, or its reply broke off."""


class Sender(NamedTuple):
    payer: Payer  # names the provider that this call goes to
    meter: JobMeter | None = None  # a guest has none

    def reply_for(self, error: LowtideError, wire: WireFormat) -> Reply:
        """The meter's own, in the place of the provider's."""
        if isinstance(error, NoReply):
            return wire.unreachable(str(error))
        if isinstance(error, Refused):
            why = str(error) if self.meter else _for_guest(error)
            return wire.cannot_pay(f"The call is refused: {why}.")
        return wire.will_not_pass(str(error))


def _for_guest(refused: Refused) -> str:
    """A guest may be a tenant, who is not told of budgets, people or hosts."""
    why = CODES[refused.reason.code].for_tenants
    if "hint" in refused.blocker:
        why += f" ({refused.blocker['hint']})"
    if refused.reason.until:
        why += f", until {refused.reason.until:%Y-%m-%d %H:%M} UTC"
    return why
