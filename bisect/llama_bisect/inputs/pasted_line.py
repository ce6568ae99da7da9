"""Make a line from someone's machine run on this one, with the programs of the build under test."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from pathlib import Path

from llama_bisect.inputs.shell_line import (
    ASSIGNMENT,
    VARIABLE,
    Call,
    Edit,
    Step,
    Word,
    call_of,
    edited,
    joined,
    name_of,
    steps_of,
)
from llama_build import InputError, upstream
from llama_build.system.shells import users_shell

_LONGEST_SCRIPT = 1 << 20
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_OUR_VARIABLE = re.compile(r"LLAMA_BISECT_(URL|PORT|PREFIX|REVISION)")
_PART_OF_A_WORD = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|[^'"]+""", re.DOTALL)
_PATH = rf"""[^\s"';|&()=]*[/\\](?P<name>{"|".join(sorted(upstream.PROGRAMS))})(?:\.exe)?"""
_NESTED = re.compile(rf"""(?:(?<=^["'])|(?<=\$\()){_PATH}(?=\s+-)""")
_WINDOWS_PATH = re.compile(r"""["']?@?[\w.-]+(\\[\w.-]+)+\\?["']?""")
_SETTING = re.compile(
    r'(?:(?i:set) +(?P<quote>")?|(?P<is_powershell>\$[Ee]nv:))(?P<name>\w+) *= *(?P<value>.*)'
)
_EXPORT = re.compile(r"export +(?P<name>\w+)=(?P<value>\S*|\"[^\"]*\"|'[^']*')")
_SEPARATOR = re.compile(r"[ \t]*(&&|[;&\n])")
_STARTS_A_STRING = re.compile(
    r"""^[^#\n]*?["']((?:[^\s"']*[/\\])?llama-[a-z-]+(?:\.exe)?)(?=["']| -)""", re.MULTILINE
)
_IN_OTHER_LANGUAGES = (".py", ".js", ".mjs", ".ts")
_SCRIPTS = (".sh", ".ps1", ".bat", ".cmd", *_IN_OTHER_LANGUAGES)


def _is_a_missing_file(step: Step) -> bool:
    """If `./main` is there, it may be a program of the user's own."""
    path = step.from_the_program[0].text.replace("\\", "/")
    return "/" in path and "$" not in path and not os.path.exists(os.path.expanduser(path))


def _own_programs(step: Step) -> Iterator[Edit]:
    call = call_of(step)
    if call:
        program = call.program[0]
        yield program.start, program.end, upstream.file_stem(program.text)
    elif (name := upstream.todays_name(step.name)) and _is_a_missing_file(step):
        yield step.from_the_program[0].start, step.from_the_program[0].end, name
    elif step.name == "curl" and os.name != "nt":  # PowerShell's users write curl.exe
        program = step.from_the_program[0]
        yield program.start, program.end, program.raw.removesuffix(".exe")
    for word in step.words:
        is_a_line = not call and step.name != "curl"  # as for `sh -c`, and not a prompt
        if (is_a_line or "$(" in word.raw) and _NESTED.search(word.raw):
            yield word.start, word.end, _NESTED.sub(r"\g<name>", word.raw)


def _windows_paths(_line: str, step: Step) -> Iterator[Edit]:
    """Only a word that then names a file or a place in the current folder is taken for one."""
    for word in step.words if users_shell().language == "sh" else ():
        if _WINDOWS_PATH.fullmatch(word.raw):
            meant = word.raw.replace("\\", "/")
            if os.path.exists(path := meant.strip("@\"'")) or path.startswith("./"):
                yield word.start, word.end, meant


def _foreign_setting(line: str, step: Step) -> Iterator[Edit]:
    """A command that sets a variable, and is written for another shell than the one that runs."""
    if not step.words:
        return
    shell, start, end = users_shell(), step.words[0].start, step.words[-1].end
    if setting := _EXPORT.fullmatch(line, start, end):
        language, value = "sh", Word(setting["value"], 0).text
    elif not (setting := _SETTING.fullmatch(line, start, end)):
        return
    elif setting["is_powershell"]:
        language, value = "powershell", Word(setting["value"], 0).text
    else:
        language, value = "bat", setting["value"].removesuffix(setting["quote"] or "")
    if language == shell.language:
        return
    if shell.setting:  # which brings its own separator
        separator = _SEPARATOR.match(line, end)
        yield start, separator.end() if separator else end, shell.setting(setting["name"], value)
    else:
        value = setting["value"] if language == "powershell" else shlex.quote(value)
        yield start, end, f"export {setting['name']}={value}"


def _path_on_windows(line: str, step: Step) -> Iterator[Edit]:
    """The build's folders must stay in front of the user's."""
    setting = step.words and _SETTING.fullmatch(line, step.words[0].start, step.words[-1].end)
    if setting and setting["name"].upper() == "PATH":
        if setting["is_powershell"]:
            yield setting.end("name"), setting.start("value"), " += ';' + "
        else:  # twice, it could pass cmd's limit of 8,191 characters
            yield *setting.span("value"), "%PATH%;" + re.sub("(?i)%PATH%", "", setting["value"])


def _single_quotes(_line: str, step: Step) -> Iterator[Edit]:
    """cmd would pass them on, and split the word at its spaces."""
    shell = users_shell()
    if shell.language == "bat" and (call_of(step) or step.name == "curl"):
        for word in step.words:
            if len(word.raw) > 1 and word.raw[0] == word.raw[-1] == "'":
                yield word.start, word.end, shell.command([word.text])


def _variables(_line: str, step: Step) -> Iterator[Edit]:
    shell, words = users_shell(), step.from_the_program
    is_exported = step.name == "export" and not shell.setting
    for word in step.words if is_exported else step.words[: len(step.words) - len(words)]:
        if not (assignment := ASSIGNMENT.match(word.text)):
            continue
        name, value = assignment.groups()
        if shell.setting:
            yield word.start, word.end, shell.setting(name, value)
        elif name in _SEARCH_PATHS:  # the build's folders must stay in front of the user's
            at = word.start + len(name) + 1
            yield at, at, f'"${{{name}:+${name}:}}"'


def _our_variables(_line: str, step: Step) -> Iterator[Edit]:
    """Each shell gets its own spelling of them, except within single quotes or after an escape."""
    shell = users_shell()
    for word in [*step.words, *(file for _, file in step.redirections if file)]:
        parts = (it for it in _PART_OF_A_WORD.finditer(word.raw) if not it[0].startswith("'"))
        for part, found in (
            (p, it) for p in parts for it in VARIABLE.finditer(word.raw, *p.span())
        ):
            name = name_of(found[0])
            is_escaped = found[0][0] == "$" and word.raw.endswith(("\\", "`"), 0, found.start())
            if found[shell.language] or is_escaped or not _OUR_VARIABLE.fullmatch(name):
                continue
            meant = shell.variable.format(name)
            if shell.language == "powershell":
                if word == step.words[0] and not step.is_called:  # or it would be an expression
                    yield word.start, word.start, "& "
            elif name.endswith("PREFIX") and not part[0].startswith('"'):  # it may hold a space
                meant = f'"{meant}"'
            yield word.start + found.start(), word.start + found.end(), meant


_CHANGES = (
    *(_foreign_setting, _windows_paths, _variables),
    *(_path_on_windows, _our_variables, _single_quotes),
)


def with_own_programs(line: str) -> str:
    """One line for each command, in which llama.cpp's programs have no path."""
    line = joined(line)
    return edited(line, (edit for step in steps_of(line) for edit in _own_programs(step)))


def for_this_shell(line: str) -> str:
    line = with_own_programs(line)
    for change in _CHANGES:
        line = edited(line, [edit for step in steps_of(line) for edit in change(line, step)])
    return line


def only_sets_variables(step: Step) -> bool:
    words = [word.raw.lower() for word in step.from_the_program]
    return not words or words[0] in ("export", "set") or words[0].startswith("$env:")


def settings_before(line: str, call: Call) -> str:
    """The commands that set variables for a call, each with the separator that ends it."""
    return "".join(
        line[step.words[0].start : following.words[0].start]
        for step, following in pairwise(step for step in steps_of(line) if step.words)
        if only_sets_variables(step) and step.words[0].start < call.program[0].start
    )


def split_off_a_server(line: str) -> tuple[str | None, str]:
    """A line that starts with a server in the foreground would never get to the rest."""
    line = joined(line).strip()
    steps = list(dropwhile(only_sets_variables, steps_of(line)))
    call = call_of(steps[0]) if steps else None
    if not call or call.name != "llama-server" or steps[0].name not in ("llama", call.name):
        return None, line
    end = call.step.words[-1].end
    is_alone = not line[end:].partition("\n")[0].strip()
    serves = call.find("-m", "--model", "-hf", "--hf-repo", "--models-dir", "--models-preset")
    return (line[:end], line[end:].strip()) if is_alone and serves else (None, line)


def scripts_in(line: str) -> dict[str, str]:
    """The text of each script that a line names, by its path."""
    scripts = {}
    for step in steps_of(for_this_shell(line)):
        for at, word in enumerate(() if call_of(step) else step.from_the_program):
            with contextlib.suppress(OSError, ValueError):  # most words name no file
                path = Path(os.path.expanduser(word.text))
                is_on_path = at == 0 and not path.exists() and shutil.which(word.text)
                path = Path(is_on_path or path)
                if path.is_file() and path.stat().st_size <= _LONGEST_SCRIPT:
                    data = path.read_bytes()
                    if data.startswith(b"#!") or path.suffix in _SCRIPTS:
                        scripts[word.text] = os.fsdecode(data)
    return scripts


def is_for_sh(name: str, text: str) -> bool:
    """Whether a script is written for a shell."""
    return not name.endswith(_IN_OTHER_LANGUAGES) and not re.match(r"#!.*(python|node|perl)", text)


def programs_in_script(name: str, text: str) -> list[str]:
    """Those of llama.cpp that a script seems to run, each with its path if it has one."""
    words = _STARTS_A_STRING.findall(text)
    if is_for_sh(name, text):
        steps = steps_of(joined(text).replace("$(", "("))
        words += [call.program[0].text for call in map(call_of, steps) if call]
        words += [word.text.partition("=")[2] for step in steps for word in step.words]
    return [word for word in words if upstream.file_stem(word) in upstream.PROGRAMS]


def refuse_foreign_programs(line: str) -> None:
    """A script cannot be rewritten, and the user's program would run on each build's library."""
    for name, text in scripts_in(line).items():
        for program in () if "LLAMA_BISECT_PREFIX" in text else programs_in_script(name, text):
            if re.search(r"[/\\]", program):
                raise InputError(
                    f"{name} runs {program}, which is the same program at every revision: write"
                    f" only {upstream.file_stem(program)} there"
                )
