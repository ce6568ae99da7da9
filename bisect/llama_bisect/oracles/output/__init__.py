"""Watching what a model with weights computes: logits and generated tokens, or embeddings."""
