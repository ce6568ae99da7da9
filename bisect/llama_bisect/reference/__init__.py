"""A Hugging Face tokenizer that says what is right."""
