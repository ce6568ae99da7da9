"""The requests for a user who gives none, and the texts that requests hold."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_bisect.inputs.chat import read_template
from llama_bisect.inputs.gguf_metadata import TEMPLATE_KEY
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.inputs.requests import CHAT, COMPLETION, RERANK, Request
from llama_bisect.oracles.template.conversations import CONVERSATIONS

STORY = "Once upon a time, in a land far away, there lived a young engineer who"
_LONGEST_PROMPT = 1 << 13  # bytes; llama-perplexity's is a whole book
_GREEDY = {"temperature": 0}
_LIMITS = {"max_tokens", "n_predict", "max_completion_tokens", "max_output_tokens"}
_GRAMMARS = ("--grammar", "--grammar-file", "-j", "--json-schema", "-jf", "--json-schema-file")


def embeds(line: ProgramLine) -> bool:
    flags = ("--embedding", "--embeddings", "--rerank", "--reranking")
    return line.call.name == "llama-embedding" or bool(line.call.find(*flags))


def built_in(line: ProgramLine, model: ModelFile) -> list[Request]:
    call = line.call
    if call.find("--rerank", "--reranking") or call.value("--pooling") == "rank":
        documents = [STORY, "Rain is due in Tromsø."]
        return [Request.of(RERANK, {"query": "Who lived far away?", "documents": documents})]
    if embeds(line):
        return [Request.of("/embedding", {"content": STORY})]
    file = os.path.expanduser(call.value("--chat-template-file"))
    template = read_template(file) if file else call.value("--chat-template")
    template = template or model.metadata().get(TEMPLATE_KEY, b"").decode(errors="replace")
    requests = [Request.of(COMPLETION, {"prompt": STORY, **_GREEDY})]
    chats = [CONVERSATIONS["a system message"], CONVERSATIONS["several turns"] | {"stream": True}]
    if "tools" in template and not call.find(*_GRAMMARS, "--no-jinja"):
        chats += [CONVERSATIONS["tools on offer"], CONVERSATIONS["a tool call and its result"]]
    if template:
        requests += [Request.of(CHAT, chat | _GREEDY) for chat in chats]
    return requests


def for_a_program(line: ProgramLine, chats: bool) -> Request:
    """It stands for the line's prompt. Only a chat under Jinja is rendered as by the server."""
    call, prompt = line.call, line.prompt[:_LONGEST_PROMPT].decode(errors="replace")
    is_a_chat = chats or (call.find("--jinja") and not call.find("-no-cnv", "--no-conversation"))
    if not (prompt and is_a_chat):
        return Request.of(COMPLETION, {"prompt": prompt})
    turns = {"system": call.value("-sys", "--system-prompt"), "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    return Request.of(CHAT, {"messages": messages})


def limited(request: Request, tokens: int) -> Request:
    """One that generates with no limit gets this one."""
    fields = request.fields
    if not fields.keys() & {"messages", "prompt"} or fields.keys() & _LIMITS:
        return request
    return replace(request, body=Request.of(request.page, fields | {"max_tokens": tokens}).body)


def texts_in(requests: Sequence[Request]) -> Iterator[bytes]:
    """Those that are tokenized as they are, with no template."""
    for fields in (request.fields for request in requests):
        for given in map(fields.get, ("prompt", "input", "content", "query", "documents")):
            for text in given if isinstance(given, list) else [given]:
                if isinstance(text, str) and text:
                    yield text.encode(errors="replace")
