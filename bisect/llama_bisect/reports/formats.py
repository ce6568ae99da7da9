"""Render a result for people."""

import io

from llama_bisect.reports.bug_form import bug_form
from llama_bisect.reports.markdown import to_markdown
from llama_bisect.reports.pages import page
from llama_bisect.reports.privacy import made_public
from llama_bisect.results import Bisection, Result
from llama_build import InputError


def render(result: Result, form: str = "text") -> str:
    """`form` is `text`, `md` or `html`. In Markdown, a culprit takes upstream's bug form."""
    if form == "md":
        if isinstance(result, Bisection) and result.culprit:
            return to_markdown(made_public(bug_form(result, result.culprit)))
        return to_markdown(made_public(page(result, whole=True)))
    if form == "html":
        from llama_bisect.reports.html import to_html

        return to_html(made_public(page(result, whole=True)))
    if form != "text":
        raise InputError(f"unknown report format {form!r}: use text, md or html")
    from rich.console import Console

    from llama_bisect.reports.terminal import show

    text = io.StringIO()
    show(page(result, whole=False), Console(file=text, width=100, color_system=None))
    return text.getvalue()
