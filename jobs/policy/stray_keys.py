"""Handlers that count on a metered provider's key, which no job gets."""

from collections.abc import Iterator, Mapping

from lowtide.admission.policy import Policy
from lowtide.admission.presets import APIS
from lowtide.jobs.policy.handlers import Handler


def stray_keys(policy: Policy, handlers: Mapping[str, Handler]) -> Iterator[tuple[str, str, str]]:
    """Each such handler's name, what is wrong with it, and what to do."""
    owners = policy.key_variables
    for name, handler in handlers.items():
        api = None if handler.is_remote else policy.provider(handler.provider).api
        # The meter stands in for the key of the handler's own provider.
        wanted = set(handler.variables) - {api and api.key_env}
        if handler.kind == "agent" and handler.agent == "dsh" and not (api or handler.program):
            wanted.add(APIS["deepseek"]["key_env"])
        for variable in sorted((wanted | {*handler.withheld}) & owners.keys()):
            owner, fix = owners[variable], "Give it a key of its own, in another variable."
            if not (api or handler.is_remote or variable in handler.withheld):
                fix = f'Give it provider = "{owner}", so that its calls pass the meter.'
            yield name, f"It needs {variable}, but no job gets the key of metered {owner}.", fix
