"""Where a build comes from."""

from llama_bisect.providers.base import Provider

__all__ = ["Provider"]
