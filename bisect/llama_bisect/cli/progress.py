"""Show the log on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence

import rich.progress
from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from llama_bisect.cli import streams
from llama_bisect.quoting import printable
from llama_build.progress import Progress

_SHOWN: list[Live] = []  # it would draw over a question


class Terminal(Console):
    def on_broken_pipe(self) -> None:
        streams.discard(self.file.fileno())


class _Line(rich.progress.ProgressColumn):
    def render(self, task: rich.progress.Task) -> Text:
        return Text(printable(str(task.fields["progress"])))


class _Display(logging.Handler):
    """On a terminal the search's lines remain, and below them each long job has a bar."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._spinner = Spinner("dots")
        self._bars = rich.progress.Progress(rich.progress.BarColumn(16), _Line(), console=console)
        self._running: list[Progress] = []
        self._passing = ""

    def emit(self, record: logging.LogRecord) -> None:
        is_news = record.levelno <= logging.INFO
        progress = getattr(record, "progress", None)
        if not (self._console.is_terminal and is_news and record.name.startswith("llama_build")):
            self._passing = ""
            text = Text(printable(record.getMessage()), "dim" if is_news else "yellow")
            self._console.print(text, soft_wrap=True)
        elif not progress:
            self._passing = record.getMessage()
        elif progress not in self._running:
            self._running = [*(each for each in self._running if not each.is_over), progress]
            self._passing = ""

    def __rich__(self) -> RenderableType:
        if tasks := [each.task for each in self._running if not each.is_over]:
            return self._bars.make_tasks_table(tasks)
        self._spinner.update(text=Text(printable(self._passing) or " "))
        return self._spinner


def ask(question: str, choices: Sequence[str]) -> str:
    """The first letters of a choice will do. The end of the input is like Ctrl-C."""
    console = Terminal(stderr=True)
    for live in _SHOWN:
        live.stop()
    console.print(Text(printable(question), "bold"), soft_wrap=True)
    meant: list[str] = []
    while len(meant) != 1:
        console.print(Text(f"{', '.join(choices[:-1])} or {choices[-1]}? "), end="")
        if not (answer := sys.stdin.readline()):
            raise KeyboardInterrupt
        meant = [choice for choice in choices if choice.startswith(answer.strip().lower())]
    for live in _SHOWN:
        live.start()
    return meant[0]


@contextlib.contextmanager
def showing_progress(quiet: bool) -> Iterator[None]:
    console = Terminal(stderr=True)
    display = _Display(console)
    loggers = [logging.getLogger(name) for name in ("llama_bisect", "llama_build")]
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            logger.setLevel(logging.WARNING if quiet else logging.INFO)
            logger.addHandler(display)
            stack.callback(logger.removeHandler, display)
        if console.is_terminal and not quiet:
            _SHOWN.append(stack.enter_context(Live(display, console=console, transient=True)))
            stack.callback(_SHOWN.clear)
        yield
