// Dumps llama.cpp's activations under the names of its own graph.
//
//   llama_dump MODEL.gguf OUTPUT TEXT [flash]
//   llama_dump MODEL.gguf OUTPUT --tokens=1,2,3 [flash]
//   tokscope verify -m MODEL.gguf --reference OUTPUT --names llama.cpp
//
// OUTPUT is a new folder of .npy files, or FILE.safetensors. The file also records the order of
// execution and the precision, which `--names auto` needs.

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <ggml-backend.h>
#include <llama.h>

#include "tokscope_trace.h"

enum { LONGEST_NAME = GGML_MAX_NAME + 64, LONGEST_PATH = 4096 };

// A tensor that was saved.
struct entry {
    char name[LONGEST_NAME];
    const struct ggml_tensor *tensor;
    int namesakes;  // Earlier tensors that had this name.
};

struct dump {
    const char *path;
    tokscope_trace *trace;  // NULL for a folder.
    int64_t tokens;
    struct entry *entries;
    size_t count;
    char last_named[GGML_MAX_NAME];
};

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
    char path[LONGEST_PATH], partial[LONGEST_PATH + 16], fields[HEADER];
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

static bool is_unnamed(const struct ggml_tensor *tensor) {
    return !strncmp(tensor->name, "node_", 5) || strpbrk(tensor->name, " (/");
}

static bool only_moves(const struct ggml_tensor *tensor) {
    enum ggml_op op = tensor->op;
    // The last layer picks the rows that get logits, which here are all.
    if (op == GGML_OP_GET_ROWS) return tensor->src[0]->op != GGML_OP_NONE;
    return op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE ||
           op == GGML_OP_TRANSPOSE || op == GGML_OP_CONT || op == GGML_OP_CPY || op == GGML_OP_SET_ROWS;
}

// Floats with one row for each token: [tokens, width] or [tokens, heads, head size]. Scores and
// the heads' outputs have the heads first, and unnamed views only repeat other tensors.
static bool is_wanted(const struct ggml_tensor *tensor, int64_t tokens) {
    const int64_t *sizes = tensor->ne;
    bool has_rows = sizes[3] == 1 && (sizes[2] == tokens || (sizes[2] == 1 && sizes[1] == tokens));
    bool has_heads_first = !strncmp(tensor->name, "kq-", 3) || !strncmp(tensor->name, "kq_", 3) ||
                           !strncmp(tensor->name, "kqv-", 4);
    return tensor->type == GGML_TYPE_F32 && ggml_nelements(tensor) > 0 && has_rows &&
           !has_heads_first && !(is_unnamed(tensor) && only_moves(tensor));
}

// A copy without gaps, since Q, K and V may be views of one fused projection.
static float *values_of(const struct ggml_tensor *tensor) {
    char *stored = allocate(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, stored, 0, ggml_nbytes(tensor));
    float *values = allocate((size_t)ggml_nelements(tensor) * sizeof *values), *next = values;
    for (size_t plane = 0; plane < (size_t)tensor->ne[2]; plane++)
        for (size_t row = 0; row < (size_t)tensor->ne[1]; row++)
            for (size_t column = 0; column < (size_t)tensor->ne[0]; column++)
                memcpy(next++, stored + plane * tensor->nb[2] + row * tensor->nb[1] + column * tensor->nb[0],
                       sizeof *next);
    free(stored);
    return values;
}

// Q keeps its name when it is rotated and when it is scaled, so those get a suffix. A node without
// a name is called after the last that had one, which repeats from layer to layer.
static void name_node(struct dump *dump, const struct ggml_tensor *tensor, char *name) {
    if (is_unnamed(tensor)) {
        snprintf(name, LONGEST_NAME, "%s.then_%s", dump->last_named, ggml_op_desc(tensor));
        return;
    }
    bool is_scaled_q = tensor->op == GGML_OP_SCALE && tensor->name[0] == 'Q';
    const char *suffix = tensor->op == GGML_OP_ROPE ? ".rope" : is_scaled_q ? ".scale" : "";
    snprintf(name, LONGEST_NAME, "%s%s", tensor->name, suffix);
    memcpy(dump->last_named, tensor->name, sizeof dump->last_named);
}

// Of nodes that share a name, such as a projection before and after its bias, the last has it.
// The earlier ones become NAME.step1, NAME.step2 and so on.
static void step_aside(struct dump *dump, struct entry *earlier) {
    char name[LONGEST_NAME + 16], from[LONGEST_PATH], to[LONGEST_PATH];
    snprintf(name, sizeof name, "%s.step%d", earlier->name, ++earlier->namesakes);
    tokscope_trace_rename(dump->trace, earlier->name, name);
    if (dump->trace) return;
    snprintf(from, sizeof from, "%s/%s.npy", dump->path, earlier->name);
    snprintf(to, sizeof to, "%s/%s.npy", dump->path, name);
    if (rename(from, to)) fail(strerror(errno), to);
}

static struct entry *entry_for(struct dump *dump, const char *name) {
    for (size_t index = dump->count; index-- > 0;)
        if (!strcmp(dump->entries[index].name, name)) return &dump->entries[index];
    dump->entries = realloc(dump->entries, (dump->count + 1) * sizeof *dump->entries);
    if (!dump->entries) fail("out of memory", "llama_dump");
    struct entry *entry = memset(&dump->entries[dump->count++], 0, sizeof *entry);
    strcpy(entry->name, name);
    return entry;
}

static bool on_node(struct ggml_tensor *tensor, bool ask, void *state) {
    struct dump *dump = state;
    if (!is_wanted(tensor, dump->tokens)) return !ask;
    if (ask) return true;
    char name[LONGEST_NAME], shape[64];
    name_node(dump, tensor, name);
    struct entry *entry = entry_for(dump, name);
    bool is_reshaped = entry->tensor && tensor->op == GGML_OP_RESHAPE && tensor->src[0] == entry->tensor;
    if (entry->tensor && !is_reshaped) step_aside(dump, entry);
    entry->tensor = tensor;

    float *values = values_of(tensor);
    size_t count = (size_t)ggml_nelements(tensor), tokens = (size_t)dump->tokens;
    long long width = tensor->ne[0], rows = tensor->ne[1], planes = tensor->ne[2];
    snprintf(shape, sizeof shape, "%lld, %lld, %lld", planes, rows, width);
    if (!dump->trace)
        write_npy(dump->path, name, "<f4", shape, values, count * sizeof *values);
    else if (!is_reshaped)
        tokscope_trace_rows(dump->trace, name, values, tokens, count / tokens);
    free(values);
    return true;
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && !strcmp(text + strlen(text) - strlen(ending), ending);
}

static int32_t read_ids(char *list, int32_t vocab_size, llama_token *tokens) {
    int32_t count = 0;
    for (char *word = strtok(list, ","), *end; word; word = strtok(NULL, ",")) {
        long id = strtol(word, &end, 10);
        if (*end || id < 0 || id >= vocab_size) fail("expected a token id of this model", word);
        tokens[count++] = (llama_token)id;
    }
    return count;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    bool flash = count == 5 && !strcmp(arguments[4], "flash");
    if (count != 4 && !flash) fail("expected MODEL.gguf OUTPUT TEXT [flash]", "llama_dump");
    char *output = arguments[2], *text = arguments[3];
    // An earlier dump's files would be mixed in with this one's.
    struct stat existing;
    if (!stat(output, &existing)) fail("it exists; name a new one", output);
    tokscope_trace trace;
    struct dump dump = {.path = output, .last_named = "start"};
    if (ends_with(output, ".safetensors")) dump.trace = &trace;
    tokscope_trace_init(dump.trace, "llama.cpp");
    tokscope_trace_metadata(dump.trace, "producer", "llama.cpp");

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
        batch.n_tokens = read_ids(text + 9, llama_vocab_n_tokens(vocab), batch.token);
    if (batch.n_tokens < 1) fail("the text has no tokens", "llama_dump");
    for (int32_t i = 0; i < batch.n_tokens; i++) {
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    dump.tokens = batch.n_tokens;
    if (!dump.trace && mkdir(output, 0777)) fail(strerror(errno), output);

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = (uint32_t)batch.n_tokens;
    settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.op_offload = false;
    settings.cb_eval = on_node;
    settings.cb_eval_user_data = &dump;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context || llama_decode(context, batch)) fail("llama.cpp cannot run this model", arguments[1]);

    // Written last, so that a dump that was cut short cannot be taken for a whole one.
    char shape[16];
    snprintf(shape, sizeof shape, "%d,", batch.n_tokens);
    if (!dump.trace)
        write_npy(output, "inp_tokens", "<i4", shape, batch.token, batch.n_tokens * sizeof(llama_token));
    tokscope_trace_tokens(dump.trace, batch.token, (size_t)batch.n_tokens);
    if (tokscope_trace_save(dump.trace, output)) fail(trace.error, "llama_dump");
    tokscope_trace_free(dump.trace);
    free(dump.entries);
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
