"""Blocks as one self-contained page, with no script."""

from collections.abc import Iterable

import jinja2

from llama_bisect.quoting import printable, visible
from llama_bisect.reports.chart import chart
from llama_bisect.reports.document import Block, excerpt
from llama_bisect.reports.strips import lay_out


def to_html(blocks: Iterable[Block]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llama_bisect.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        printable=printable, visible=visible, excerpt=excerpt, chart=chart, lay_out=lay_out
    )
    named = [(type(block).__name__, block) for block in blocks]
    return environment.get_template("page.html.jinja").render(blocks=named)
