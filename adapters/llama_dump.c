// Dumps llama.cpp's activations as a folder of .npy files, under the names of its own graph.
//
//   llama_dump MODEL.gguf FOLDER TEXT [flash]
//   llama_dump MODEL.gguf FOLDER --tokens=1,2,3 [flash]
//   tokscope verify -m MODEL.gguf --reference FOLDER --names llama.cpp

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <ggml-backend.h>
#include <llama.h>

static void fail(const char *what, const char *subject) {
    fprintf(stderr, "error: %s: %s\n", subject, what);
    exit(2);
}

static void *allocate(size_t size) {
    void *memory = malloc(size);
    if (!memory) fail("out of memory", "llama_dump");
    return memory;
}

static void write_npy(const char *folder, const char *name, const char *type, const char *shape,
                      const void *data, size_t size) {
    enum { HEADER = 118 };  // With the ten bytes before it, a multiple of 64.
    char path[4096], partial[4200], fields[HEADER];
    snprintf(path, sizeof path, "%s/%s.npy", folder, name);
    snprintf(partial, sizeof partial, "%s.partial", path);
    snprintf(fields, sizeof fields, "{'descr': '%s', 'fortran_order': False, 'shape': (%s)}", type,
             shape);
    FILE *file = fopen(partial, "wb");
    if (!file) fail(strerror(errno), path);
    fprintf(file, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, HEADER, 0, HEADER - 1, fields);
    if (fwrite(data, 1, size, file) != size || fclose(file) || rename(partial, path))
        fail(strerror(errno), path);
}

// Views, cache writes and unnamed nodes repeat other tensors, or are not one row per token.
static bool is_wanted(const struct ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) &&
           !strpbrk(tensor->name, " (/") && strncmp(tensor->name, "node_", 5) &&
           strncmp(tensor->name, "kq-", 3) && strncmp(tensor->name, "kq_", 3);
}

// Nodes may share a name, and then the last wins: a projection with its bias, split into heads.
// Q keeps its name when it is rotated and when it is scaled, so those get a suffix.
static bool on_node(struct ggml_tensor *tensor, bool ask, void *folder) {
    if (ask || !is_wanted(tensor)) return !ask || is_wanted(tensor);
    char name[GGML_MAX_NAME + 8], shape[64];
    bool is_scaled_q = tensor->op == GGML_OP_SCALE && tensor->name[0] == 'Q';
    const char *suffix = tensor->op == GGML_OP_ROPE ? ".rope" : is_scaled_q ? ".scale" : "";
    snprintf(name, sizeof name, "%s%s", tensor->name, suffix);
    long long width = tensor->ne[0], rows = tensor->ne[1], planes = tensor->ne[2];
    snprintf(shape, sizeof shape, "%lld, %lld, %lld", planes, rows, width);
    void *data = allocate(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, data, 0, ggml_nbytes(tensor));
    write_npy(folder, name, "<f4", shape, data, ggml_nbytes(tensor));
    free(data);
    return true;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    bool flash = count == 5 && !strcmp(arguments[4], "flash");
    if (count != 4 && !flash) fail("expected MODEL.gguf FOLDER TEXT [flash]", "llama_dump");
    char *folder = arguments[2], *text = arguments[3];

    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    struct llama_model_params on_cpu = llama_model_default_params();
    on_cpu.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(arguments[1], on_cpu);
    if (!model) fail("llama.cpp cannot load this model", arguments[1]);

    int32_t length = (int32_t)strlen(text), room = length + 8;
    struct llama_batch batch = llama_batch_init(room, 0, 1);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    if (strncmp(text, "--tokens=", 9))
        batch.n_tokens = llama_tokenize(vocab, text, length, batch.token, room, true, true);
    else
        for (char *id = strtok(text + 9, ","); id; id = strtok(NULL, ","))
            batch.token[batch.n_tokens++] = atoi(id);
    if (batch.n_tokens < 1) fail("the text has no tokens", "llama_dump");
    for (int32_t i = 0; i < batch.n_tokens; i++) {
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    // An earlier dump's files would be mixed in with this one's.
    if (mkdir(folder, 0777)) fail(errno == EEXIST ? "it exists; name a new one" : strerror(errno), folder);

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = (uint32_t)batch.n_tokens;
    settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.op_offload = false;
    settings.cb_eval = on_node;
    settings.cb_eval_user_data = folder;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context || llama_decode(context, batch)) fail("llama.cpp cannot run this model", arguments[1]);

    // Written last, so that a dump that was cut short cannot be taken for a whole one.
    char shape[16];
    snprintf(shape, sizeof shape, "%d,", batch.n_tokens);
    write_npy(folder, "inp_tokens", "<i4", shape, batch.token, batch.n_tokens * sizeof(llama_token));
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
