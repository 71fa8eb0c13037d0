/* Bad input gives a status and a message. */
#include <math.h>

#include "check.h"

#define REFUSES(call, words) FAILS(call, ARGUMENT, words)

static void loading(void) {
    tokscope_model *model = (tokscope_model *)&model;
    FAILS(tokscope_model_load("./missing.gguf", NULL, NULL, NULL, &model), MODEL, "missing.gguf");
    CHECK(model == NULL);
    REFUSES(tokscope_model_load(NULL, NULL, NULL, NULL, &model), "`name` is NULL");
    REFUSES(tokscope_model_load("a\xff", NULL, NULL, NULL, &model), "byte 0xff at offset 1");
    REFUSES(tokscope_model_load(MODEL, "threads=2", NULL, NULL, &model), "JSON object");
    REFUSES(tokscope_model_load(MODEL, "{\"threads\": 0}", NULL, NULL, &model), "`threads` is 0");
    REFUSES(tokscope_model_load(MODEL, NULL, NULL, NULL, NULL), "`result` is NULL");
}

static void requests(const tokscope_model *model) {
    tokscope_request *request = new_request(NULL);
    tokscope_completion *completion;
    REFUSES(tokscope_generate(model, request, NULL, NULL, &completion), "`prompt` or `messages`");
    REFUSES(tokscope_generate(NULL, request, NULL, NULL, &completion), "`model` is NULL");
    REFUSES(tokscope_generate(model, NULL, NULL, NULL, &completion), "`request` is NULL");
    REFUSES(tokscope_generate(model, request, NULL, NULL, NULL), "`result` is NULL");

    OK(tokscope_request_set_text(request, "prompt", "Once upon"));
    REFUSES(tokscope_request_set_text(request, "prompt", NULL), "`value` is NULL");
    REFUSES(tokscope_request_set_text(request, NULL, "a"), "`field` is NULL");
    REFUSES(tokscope_request_set_text(request, "prompt", "\xc3("), "expected UTF-8");
    REFUSES(tokscope_request_set_text(request, "max_tokens", "5"), "max_tokens");
    REFUSES(tokscope_request_set_int(request, "max_token", 5), "max_tokens");
    REFUSES(tokscope_request_set_float(request, "temperature", NAN), "finite");
    REFUSES(tokscope_request_set_json(request, NULL), "`json` is NULL");
    REFUSES(tokscope_request_set_json(request, "[1]"), "JSON object");
    REFUSES(tokscope_request_set_json(request, "{\"prompt\": \"a\", \"x\\u0000y\": 1}"), "x\\0y");
    REFUSES(tokscope_request_add_message(request, "robot", "hi"), "assistant");
    REFUSES(tokscope_request_add_message(request, "user", NULL), "`content` is NULL");
    REFUSES(tokscope_request_add_hook(request, "embed", NULL, NULL), "`on_hook` is NULL");
    /* None of those changed it. */
    completion = run(model, request);
    CHECK(strcmp(completion->text, STORY) == 0);
    tokscope_completion_free(completion);

    OK(tokscope_request_set_float(request, "top_p", 7));
    REFUSES(tokscope_generate(model, request, NULL, NULL, &completion), "7");
    OK(tokscope_request_set_json(request, "{\"top_p\": null, \"regex\": \"(\"}"));
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), CONSTRAINT, "unclosed group");

    char prompt[1100] = "";
    memset(prompt, '7', sizeof prompt - 1);
    OK(tokscope_request_set_json(request, "{\"regex\": null}"));
    OK(tokscope_request_set_text(request, "prompt", prompt));
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), CONTEXT_FULL, "1024");
    tokscope_request_free(request);
}

static void texts(const tokscope_model *model) {
    tokscope_tokens *tokens;
    tokscope_text *text;
    tokscope_info *info;
    uint32_t unknown = 445;
    REFUSES(tokscope_tokenize(model, NULL, 1, true, &tokens), "`text` is NULL");
    REFUSES(tokscope_tokenize(model, "\xc3\xaf", 1, true, &tokens), "expected UTF-8");
    REFUSES(tokscope_tokenize(model, "a", (size_t)-1, true, &tokens), "negative");
    REFUSES(tokscope_tokenize(NULL, "a", 1, true, &tokens), "`model` is NULL");
    REFUSES(tokscope_detokenize(model, NULL, 1, &text), "`ids` is NULL");
    REFUSES(tokscope_detokenize(model, &unknown, 1, &text), "below 445");
    REFUSES(tokscope_model_info(NULL, &info), "`model` is NULL");
}

void test_errors(const tokscope_model *model) {
    loading();
    requests(model);
    texts(model);

    tokscope_request_cancel(NULL);
    tokscope_request_uncancel(NULL);
    tokscope_request_free(NULL);
    tokscope_model_free(NULL);
    tokscope_info_free(NULL);
    tokscope_completion_free(NULL);
    tokscope_tokens_free(NULL);
    tokscope_text_free(NULL);
}
