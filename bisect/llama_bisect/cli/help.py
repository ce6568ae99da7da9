"""Lay out `--help`: an example first, and the options by what they are for."""

import inspect
from typing import Any

import click

SECTIONS = {
    "Revisions": "--good --bad --against --repo --prebuilt --patch --exhaustive",
    "Model": "--model --override --chat-template",
    "Inputs": "--text --file --escape --cases --chat --add-special --parse-special --seed",
    "What is right": "--expect --reference",
    "What is watched": "--watch --tolerance --param",
    "A command of your own": "--exec --match --exit-code --crashes --serve",
    "Slowdowns and rare failures": "--metric --repeat --max-runs",
    "Converters": "--convert --pre-tokenizer --architecture --keep --trust-remote-code"
    " --converter-python",
    "Building and running": "--backend --cuda-arch -D --full --lean --target --jobs --timeout"
    " --scheduler",
    "Output": "--prefix --explain --budget --fail-if-different --report --save --json --quiet",
}
# What a user of llama.cpp's own programs is likely to type, and what we call it.
_THEIRS = {
    "-m": "--model",
    "-p": "--text",
    "--prompt": "--text",
    "-f": "--file",
    "--override-kv": "--override",
    "--no-bos": "--no-add-special",
}


def _write_example(formatter: click.HelpFormatter, example: str) -> None:
    with formatter.section("Example"):
        for line in inspect.cleandoc(example).splitlines():
            formatter.write(f"  {line}\n")


class Command(click.Command):
    def __init__(self, *arguments: Any, example: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.example = example

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_example(formatter, self.example)
        super().format_help_text(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {option.opts[0]: option.get_help_record(ctx) for option in self.params}
        for title, names in SECTIONS.items():
            if rows := list(filter(None, map(records.get, names.split()))):
                with formatter.section(title):
                    formatter.write_dl(rows)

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
        """As they are defined, with the most used first."""
        return list(self.commands)
