"""The corpus, and the hunt for mismatches in it. (`llama_bisect.audit` is the function.)"""
