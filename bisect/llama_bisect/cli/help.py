"""Lay out `--help`: an example first, and the options by what they are for."""

import inspect
from typing import Any

import click

from llama_bisect.cli.options import SECTIONS

# What a user of llama.cpp's own programs is likely to type, and what we call it.
_THEIRS = {
    "-m": "--model",
    "-p": "--text",
    "--prompt": "--text",
    "-f": "--file",
    "--override-kv": "--override",
    "--no-bos": "--no-add-special",
}


class Command(click.Command):
    def __init__(self, *arguments: Any, example: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.example = example

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            for line in inspect.cleandoc(self.example).splitlines():
                formatter.write(f"  {line}\n")
        super().format_help_text(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {option.opts[0]: option.get_help_record(ctx) for option in self.params}
        for title, usages in SECTIONS.items():
            if rows := [row for usage in usages if (row := records.get(usage.split()[0]))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
        rare = [
            it.opts[0]
            for it in self.params
            if isinstance(it, click.Option) and it.hidden and it.help
        ]
        if rare:
            formatter.write_paragraph()
            formatter.write_text(f"As for run, also: {', '.join(rare)}.")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if ours := _THEIRS.get(error.option_name):
                message = f"No such option {error.option_name!r}. Did you mean {ours!r}?"
                raise click.UsageError(message, ctx) from None
            raise


class Group(Command, click.Group):
    command_class = Command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group.format_options(self, ctx, formatter)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order of their definition, which puts the most used first."""
        return list(self.commands)
