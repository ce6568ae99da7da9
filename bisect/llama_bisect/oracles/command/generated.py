"""The tokens that a server has generated, each with the probabilities at its step.

A reply lists no token that ends inside a character, although two texts can part at one.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import httpx2

from llama_bisect.inputs.requests import COMPLETION
from llama_bisect.oracles.command.replies import Answer
from llama_bisect.oracles.command.ties import Token

Request = dict[str, Any]
Post = Callable[[str, Request], Request]

NO_USABLE_REPLY = (httpx2.HTTPError, ValueError, LookupError, TypeError)
_DRAWS_FOR_A_STEP = 16  # they miss a chance of one in five in one case of thirty-five
_SPARE_DRAWS = 64  # beyond one for each token; they go to the start, where most texts part


def _token(step: Request) -> Token:
    candidates = step.get("top_logprobs") or step.get("top_probs") or ()
    return Token(
        step["id"],
        {it["id"]: it["prob"] if "prob" in it else math.exp(it["logprob"]) for it in candidates},
        {it["id"]: it.get("token", "") for it in (*candidates, step)},
    )


def _unlisted(post: Post, request: Request, taken: int, seeds: Iterator[int]) -> Token:
    """The chances after a prompt do not depend on the draw, so any listed token tells them."""
    asked = request | {"n_predict": 1, "cache_prompt": True}
    if not request["post_sampling_probs"]:
        asked["logit_bias"] = [["a", 1000]]
    told = Token(taken, {})
    for seed in islice(seeds, _DRAWS_FOR_A_STEP):
        if steps := post(COMPLETION, asked | {"seed": seed}).get("completion_probabilities"):
            told = _token(steps[0])
            break
    return Token(taken, told.candidates, {**told.pieces, taken: ""}, is_listed=False)


def _all_ids(post: Post, request: Request, listed: Sequence[Token]) -> list[int]:
    """A chat's reply lacks them, so they are generated again. A cached prompt rounds otherwise."""
    for is_cached in (True, False):
        asked = request | {"cache_prompt": is_cached, "return_tokens": True}
        ids: list[int] = post(COMPLETION, asked)["tokens"]
        unmatched = iter(ids)
        if len(ids) == request["n_predict"] and all(it.id in unmatched for it in listed):
            return ids
    raise LookupError("the server generates another text")


def _with_the_unlisted(
    post: Post, request: Request, listed: Sequence[Token], answer: Answer
) -> list[Token]:
    prompt = (post("/apply-template", request) if "messages" in request else request)["prompt"]
    start = post("/tokenize", {"content": prompt, "add_special": True})["tokens"]
    if len(start) != answer.prompt_tokens:
        raise LookupError("the server has added to the prompt")
    ids = _all_ids(post, request | {"prompt": start, "n_predict": answer.generated_tokens}, listed)
    tokens, rest, seeds = [], list(listed), iter(range(len(ids) + _SPARE_DRAWS))
    for at, taken in enumerate(ids):
        if rest and rest[0].id == taken:
            tokens.append(rest.pop(0))
        else:
            tokens.append(_unlisted(post, request | {"prompt": start + ids[:at]}, taken, seeds))
    return tokens


def tokens_of(post: Post, request: Request, reply: Request, answer: Answer) -> list[Token]:
    """It gives only the listed ones if the rest cannot be learned."""
    steps = reply.get("completion_probabilities") or reply["choices"][0]["logprobs"]["content"]
    listed = list(map(_token, steps))
    if len(listed) < (answer.generated_tokens or 0):
        with contextlib.suppress(*NO_USABLE_REPLY):
            return _with_the_unlisted(post, request, listed, answer)
    return listed
