"""Find each token's place in its text, which llama.cpp does not tell.

The text is rewritten as the tokenizer sees it, and the tokens must spell exactly that. How a
tokenizer rewrites is learnt by asking it, so it holds in every era. Where the tokens spell
something else, there are no offsets.
"""
