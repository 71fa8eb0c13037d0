/* Hooks read what PyTorch computes, and replace values. */
#include <math.h>

#include "check.h"

/* A safetensors file: the length of a JSON header, that header, and the data. */
typedef struct {
    char *bytes;
    uint64_t header_length;
    int calls;
} Trace;

static Trace read_trace(void) {
    FILE *file = fopen("fixtures/builtin/trace.safetensors", "rb");
    CHECK(file && fseek(file, 0, SEEK_END) == 0);
    size_t size = (size_t)ftell(file);
    Trace trace = {.bytes = calloc(size + 1, 1)};
    rewind(file);
    CHECK(fread(trace.bytes, 1, size, file) == size && fclose(file) == 0);
    memcpy(&trace.header_length, trace.bytes, 8);
    return trace;
}

static const void *tensor(const Trace *trace, const char *name) {
    char key[64];
    size_t offset = 0;
    snprintf(key, sizeof key, "\"%s\":{", name);
    const char *entry = strstr(trace->bytes + 8, key);
    CHECK(entry && sscanf(strstr(entry, "data_offsets"), "data_offsets\":[%zu", &offset) == 1);
    return trace->bytes + 8 + trace->header_length + offset;
}

static int compare(const tokscope_tap *tap, void *data) {
    Trace *trace = data;
    const float *expected = tensor(trace, tap->name);
    const int64_t *tokens = tensor(trace, "tokens");
    CHECK(tap->rows > 0);
    for (size_t row = 0; row < tap->rows; row++) {
        size_t position = tap->positions[row];
        CHECK(position < 5 && tap->tokens[row] == tokens[position]);
        double error = 0, size = 0;
        for (size_t i = 0; i < tap->width; i++) {
            double wanted = expected[position * tap->width + i];
            error += fabs(tap->values[row * tap->width + i] - wanted);
            size += fabs(wanted);
        }
        /* The KV cache is in f16. */
        CHECK(error < 5e-3 * size);
    }
    trace->calls++;
    return 0;
}

static void reads(const tokscope_model *model) {
    Trace trace = read_trace();
    tokscope_request *request = new_request("Once upon a");
    OK(tokscope_request_set_int(request, "max_tokens", 3));
    OK(tokscope_request_add_hook(request, "layers.*.{k,attn}", compare, &trace));
    OK(tokscope_request_add_hook(request, "logits", compare, &trace));
    tokscope_completion_free(run(model, request));
    /* Five hooks, for the prompt and for the two tokens that are fed back. */
    CHECK(trace.calls == 5 * 3);
    tokscope_request_free(request);
    free(trace.bytes);
}

static int silence_first_head(const tokscope_tap *tap, void *user_data) {
    (void)user_data;
    for (size_t row = 0; row < tap->rows; row++) {
        if (tap->positions[row] > 0) memset(tap->values + row * tap->width, 0, 32 * sizeof(float));
    }
    return 0;
}

static int expect_silence(const tokscope_tap *tap, void *rows) {
    for (size_t row = 0; row < tap->rows; row++) {
        CHECK((tap->values[row * tap->width + 31] == 0) == (tap->positions[row] > 0));
    }
    *(size_t *)rows += tap->rows;
    return 0;
}

static int force_token(const tokscope_tap *tap, void *token) {
    if (tap->positions[0] == 2) tap->values[*(uint32_t *)token] = 1000;
    return 0;
}

static void replaces(const tokscope_model *model) {
    tokscope_request *request = new_request("Once upon");
    uint32_t forced = 77;
    size_t rows = 0;
    OK(tokscope_request_set_int(request, "max_tokens", 2));
    OK(tokscope_request_add_hook(request, "layers.*.attn", silence_first_head, NULL));
    OK(tokscope_request_add_hook(request, "layers.1.attn", expect_silence, &rows));
    OK(tokscope_request_add_hook(request, "logits", force_token, &forced));
    tokscope_completion *completion = run(model, request);
    CHECK(completion->tokens[0] != forced && completion->tokens[1] == forced && rows == 3);
    tokscope_completion_free(completion);
    tokscope_request_free(request);
}

static int reenter(const tokscope_tap *tap, void *model) {
    (void)tap;
    tokscope_request *request = new_request("Once");
    tokscope_completion *completion;
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), BUSY, "a hook cannot run");
    tokscope_request_free(request);
    return 42;
}

static void fails(const tokscope_model *model) {
    tokscope_request *request = new_request("Once upon");
    tokscope_completion *completion;
    OK(tokscope_request_add_hook(request, "layers.1.q", reenter, (void *)model));
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), HOOK, "returned 42");
    CHECK(strstr(tokscope_last_error(), "layers.1.q") && completion == NULL);
    OK(tokscope_request_add_hook(request, "layers.9.*", reenter, NULL));
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), ARGUMENT, "matches no hook");
    tokscope_request_free(request);
}

void test_hooks(const tokscope_model *model) {
    reads(model);
    replaces(model);
    fails(model);
    /* Neither replaced values nor a failure stay behind. */
    check_story(model);
}
