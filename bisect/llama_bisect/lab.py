"""The settings of a piece of work, and all that they open."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Self

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.chat import Messages, Request, as_case, as_request
from llama_bisect.oracles.base import watched
from llama_bisect.resources import Resources
from llama_bisect.settings import Settings
from llama_build import Host, InputError


def _open_host(settings: Settings) -> Host:
    return Host(Path(settings.cache) if settings.cache else None, settings.jobs)


@dataclass(kw_only=True)
class Lab(Settings):
    """Close it, or use `with`. A setting that is changed counts from the next call on."""

    def __post_init__(self) -> None:
        settings = self.snapshot()
        self._open(settings, _open_host(settings), host_is_new=True)

    def __setattr__(self, name: str, value: object) -> None:
        settings = [item.name for item in fields(Settings)]
        is_new = name not in settings and not name.startswith("_") and not hasattr(type(self), name)
        if is_new and (meant := get_close_matches(name, settings, 1, cutoff=0.85)):
            raise InputError(f"a Lab has no setting {name}: is it {meant[0]}?")
        super().__setattr__(name, value)

    def _open(self, settings: Settings, host: Host, host_is_new: bool) -> None:
        try:
            wants_weights = any(kind.needs_weights for kind in watched(settings).values())
            self._resources = Resources(settings, host, wants_weights)
        except BaseException:
            if host_is_new:
                host.close()
            raise

    def _follow_settings(self) -> None:
        settings, old = self.snapshot(), self._resources
        if repr(settings) == repr(old.settings):  # as values, 1 would pass for True or 1.0
            return
        old.host.runner.check()
        moved = (settings.cache, settings.jobs) != (old.settings.cache, old.settings.jobs)
        self._open(settings, _open_host(settings) if moved else old.host, host_is_new=moved)
        old.close()
        if moved:
            old.host.close()

    def close(self) -> None:
        self._resources.close()
        self._resources.host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def resources(self) -> Resources:
        self._follow_settings()
        return self._resources

    @contextlib.contextmanager
    def changed(self, **settings: object) -> Iterator[None]:
        """Have other settings for a while."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def chat(self, messages: Messages | Request) -> Case:
        """The case for a list of messages, or for a request that has one."""
        case, resources = as_case(as_request(messages)), self.resources
        if any(kind.takes_requests for kind in watched(resources.settings).values()):
            return case
        resources.reopen_model()
        return resources.rendered(case)
