"""A found regression under the headings of upstream's bug form."""

import os
from collections.abc import Iterator

from llama_bisect.quoting import short
from llama_bisect.reports import variation, views
from llama_bisect.reports.changes import explanation, location
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph
from llama_bisect.results import Bisection, Change
from llama_build.system import files
from llama_build.system.shells import users_shell

_SYSTEMS = {"linux": "Linux", "macos": "Mac", "windows": "Windows"}  # as the form has them


def _versions(result: Bisection) -> Facts:
    facts = []
    for role, end in zip(("good", "bad"), result.endpoints, strict=False):
        if revision := end.revision:
            release = f"{revision.subject} (llama.cpp {revision.upstream})"
            facts.append((role, release if revision.upstream else revision.id))
    return Facts([*facts, *result.versions.items()])


def bug_form(result: Bisection, change: Change) -> Iterator[Block]:
    place = short(change.revision.id) if change.revision else "the change"
    yield from (Heading("Name and Version"), _versions(result))
    yield from (Heading("Operating systems"), Paragraph(_SYSTEMS[files.SYSTEM]))
    yield from (Heading("GGML backends"), Paragraph(result.backend.upper()))
    yield from (Heading("Hardware"), Paragraph(f"{files.processor()}, {os.cpu_count()} cores"))
    yield from (Heading("Models"), Paragraph(result.model or "As in the command below."))

    yield Heading("Problem description & steps to reproduce")
    yield from (Paragraph(result.message), Code(result.command, users_shell().language))
    if result.upstream_command:
        yield Paragraph("To see it with llama.cpp alone, run this before and after:")
        yield Code(result.upstream_command, users_shell().language)
    yield from variation.endpoints(result)
    yield from variation.effect_of(result, change, with_table=True)
    if not variation.is_measured(change):
        yield from views.show_in_issue(change, place)
    yield from explanation(change, whole=True)

    yield Heading("Fixed By" if result.is_fix else "First Bad Commit")
    yield from location(change, result.converted)
    for other in result.changes:
        if other is not change:
            yield Paragraph("The behaviour also changes here:")
            yield from location(other, result.converted)
            yield from variation.effect_of(result, other, with_table=True)
            if not variation.is_measured(other):
                yield from views.show(
                    other.case, [("before", other.before), ("after", other.after)]
                )

    yield Heading("Relevant log output")
    steps = [
        f"{short(step.revision)} ({step.level or 'no'} build): {step.summary}"
        for step in result.path
    ]
    yield Code("\n".join([*steps, *(f"note: {note}" for note in result.notes)]))
