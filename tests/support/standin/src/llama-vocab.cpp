// Each byte is one token.
#include "llama.h"
#include "shift.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern int base;

int32_t llama_vocab_n_tokens(const llama_vocab *) { return 1 << 12; }

int32_t llama_tokenize(const llama_vocab *, const char * text, int32_t text_len, llama_token * tokens, int32_t, bool, bool) {
    int shift = SHIFT;
    // tokenizing
    for (int i = 0; i < text_len; i++) tokens[i] = (unsigned char) text[i] + base + shift;
    return text_len;
}

int32_t llama_token_to_piece(const llama_vocab *, llama_token token, char * buf, int32_t, int32_t, bool) {
    buf[0] = token - base;
    return 1;
}
