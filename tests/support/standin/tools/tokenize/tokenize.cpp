#include "llama.h"
#include <stdio.h>
#include <string.h>

int main(int argc, char ** argv) {
    const char * text = argv[argc - 1];
    llama_token ids[256];
    int count = llama_tokenize(nullptr, text, strlen(text), ids, 256, true, true);
    for (int i = 0; i < count; i++) printf("%d%c", ids[i], i + 1 < count ? ' ' : '\n');
}
