"""Keep passwords and tokens out of what we print."""

import re

_LOGIN = re.compile(r"(?P<scheme>\w[\w+.-]*)://(?P<login>[^/\s]*)@")
_CONDA_TOKEN = re.compile(r"/t/[\w-]{16,}(?=/)")


def without_secrets(text: str) -> str:
    """Remove the login from each URL. Only ssh keeps its user: elsewhere that may be a token."""

    def public_part(url: re.Match[str]) -> str:
        if "ssh" in url["scheme"].lower():
            user = url["login"].partition(":")[0]
            return f"{url['scheme']}://{user}@"
        return f"{url['scheme']}://"

    return _CONDA_TOKEN.sub("", _LOGIN.sub(public_part, text))
