// What llama_logits.py needs of llama.cpp, whose own functions take structs that change between versions.

#include <cstring>

#include "llama.h"

extern "C" {

// Null if the file cannot be loaded.
llama_context* open_model(const char* path, int tokens, int threads) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) return nullptr;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens;
    params.n_threads = params.n_threads_batch = threads;
    return llama_init_from_model(model, params);
}

void close_model(llama_context* context) {
    auto* model = const_cast<llama_model*>(llama_get_model(context));
    llama_free(context);
    llama_model_free(model);
}

void start_sequence(llama_context* context) { llama_memory_clear(llama_get_memory(context), true); }

// Appends `count` tokens, or else as many embeddings. Unless `logits` is null, it gets a row for each. Returns 0 on
// success.
int append(llama_context* context, llama_token* tokens, float* embeddings, int count, float* logits, int vocabulary) {
    llama_batch batch = llama_batch_get_one(tokens, count);
    batch.embd = embeddings;
    int8_t* wanted = batch.logits = new int8_t[count];
    std::memset(wanted, logits != nullptr, count);
    int status = llama_decode(context, batch);
    delete[] wanted;
    if (status || !logits) return status;
    if (llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))) != vocabulary) return -1;
    for (int row = 0; row < count; row++)
        std::memcpy(logits + size_t(row) * vocabulary, llama_get_logits_ith(context, row), vocabulary * sizeof(float));
    return 0;
}
}
