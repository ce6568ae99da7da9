"""Where a build comes from: it is compiled here, or downloaded."""

from collections.abc import Callable

from llama_bisect.providers.base import Provider
from llama_bisect.providers.compiled import Compiled
from llama_bisect.settings import Settings
from llama_build import Host, Source
from llama_build.repos import names_published_builds

__all__ = ["Provider", "open_provider"]


def open_provider(host: Host, settings: Settings, source: Callable[[], Source]) -> Provider:
    """The source is opened only if it may hold binaries, or once a tree is wanted."""
    if isinstance(settings.repo, Source) or names_published_builds(settings.repo):
        from llama_bisect.providers.downloaded import Downloaded
        from llama_build.prebuilt.base import Published

        if isinstance(published := source(), Published):
            return Downloaded(host, settings, published)
    return Compiled(host, settings, source)
