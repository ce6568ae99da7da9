"""A real client: its second stream starts once the first has begun, and before that has ended."""

import os

import openai

client = openai.OpenAI(base_url=os.environ["LLAMA_BISECT_URL"] + "/v1", api_key="sk-the-users-own")


def stream(text, tokens):
    messages = [{"role": "user", "content": text}]
    extra = {"grammar": "root ::= [a-z]{150}"}
    return client.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        extra_body=extra,
    )


first = stream("one", 150)
next(first)
for chunk in [*stream("two", 8), *first]:
    print(chunk.choices[0].delta.content if chunk.choices else "")
