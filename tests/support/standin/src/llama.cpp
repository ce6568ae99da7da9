// A model is any file. The number after "base=" in it is added to every id.
#include "llama.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int base;

llama_model_params llama_model_default_params(void) { return {}; }
void llama_model_free(llama_model *) {}
const llama_vocab * llama_model_get_vocab(const llama_model * model) { return (llama_vocab *) model; }

llama_model * llama_model_load_from_file(const char * path_model, llama_model_params) {
    static char data[4096];
    FILE * file = fopen(path_model, "rb");
    if (!file) return nullptr;
    char * found = (char *) memmem(data, fread(data, 1, sizeof data - 1, file), "base=", 5);
    fclose(file);
    base = found ? atoi(found + 5) : 0;
    // loaded
    return (llama_model *) data;
}
