"""What a pause, a hold or a limit applies to."""

from dataclasses import dataclass

from lowtide.base.errors import UsageError, quoted
from lowtide.base.names import check_name


@dataclass(frozen=True, order=True)
class Scope:
    """As text it is "global", "provider:P", "account:P:A" or "tenant:T".

    Only a hold applies to "worker:P:W", one worker's jobs of one provider.
    """

    kind: str
    name: str = ""

    @classmethod
    def of(
        cls, provider: str | None = None, account: str | None = None, tenant: str | None = None
    ) -> "Scope":
        if tenant is not None:
            if provider is not None or account is not None:
                raise UsageError("A tenant is paused across providers: name the tenant alone.")
            return cls("tenant", check_name(tenant, "tenant"))
        if provider is None:
            if account is not None:
                raise UsageError(
                    f"An account belongs to a provider: say whose {quoted(account)} is."
                )
            return cls("global")
        if account is None:
            return cls("provider", check_name(provider, "provider"))
        return cls(
            "account", f"{check_name(provider, 'provider')}:{check_name(account, 'account')}"
        )

    @classmethod
    def parse(cls, text: str) -> "Scope":
        kind, _, name = text.partition(":")
        return cls(kind, name)

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @property
    def provider(self) -> str | None:
        return self.name.partition(":")[0] if self.kind in ("provider", "account") else None

    @property
    def label(self) -> str:
        """For a sentence."""
        if self.kind in ("account", "model", "worker"):
            provider, _, name = self.name.partition(":")
            return f"{self.kind} {name} of {provider}"
        return "everything" if self.kind == "global" else f"{self.kind} {self.name}"

    @property
    def resume_command(self) -> str:
        provider, _, account = self.name.partition(":")
        arguments = {
            "provider": f" {provider}",
            "account": f" {provider} --account {account}",
            "worker": f" {provider}",
            "tenant": f" --tenant {self.name}",
        }
        return f"lowtide resume{arguments.get(self.kind, '')}"


def is_pausable(scope: Scope) -> bool:
    """A pause key may be set by hand, so a scope that was read from Redis may be malformed."""
    try:
        if scope.kind == "tenant":
            return scope == Scope.of(tenant=scope.name)
        return scope == Scope.of(*scope.name.split(":", 1) if scope.name else ())
    except UsageError:
        return False
