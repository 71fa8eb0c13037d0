/* No panic reaches C. One that did would abort this program. */
#include "check.h"

/* Only in a development build: see src/planted.rs. */
void tokscope_plant_panic(uint32_t count);

#define SURVIVES(count, call) (tokscope_plant_panic(count), FAILS(call, INTERNAL, "planted"))

static int ignore(const tokscope_tap *tap, void *user_data) {
    (void)tap, (void)user_data;
    return 0;
}

void test_panics(void) {
    tokscope_model *model;
    tokscope_request *request;
    tokscope_completion *completion;
    tokscope_info *info;
    tokscope_tokens *tokens;
    tokscope_text *text;

    SURVIVES(1, tokscope_model_load(MODEL, NULL, NULL, NULL, &model));
    SURVIVES(1, tokscope_request_new(&request));
    OK(tokscope_model_load(MODEL, NULL, NULL, NULL, &model));
    request = new_request("Once upon");
    SURVIVES(1, tokscope_model_info(model, &info));
    SURVIVES(1, tokscope_tokenize(model, "a", 1, true, &tokens));
    SURVIVES(1, tokscope_detokenize(model, NULL, 0, &text));
    SURVIVES(1, tokscope_request_set_text(request, "stop", "a"));
    SURVIVES(1, tokscope_request_set_int(request, "seed", 1));
    SURVIVES(1, tokscope_request_set_float(request, "top_p", 1));
    SURVIVES(1, tokscope_request_set_json(request, "{}"));
    SURVIVES(1, tokscope_request_add_message(request, "user", "a"));
    SURVIVES(1, tokscope_request_add_hook(request, "embed", ignore, NULL));

    /* Between two steps, after which the model is as good as before. */
    SURVIVES(4, tokscope_generate(model, request, NULL, NULL, &completion));
    CHECK(completion == NULL);
    check_story(model);

    /* In the middle of a step, where the engine blames the hook. */
    OK(tokscope_request_add_hook(request, "layers.1.attn", ignore, NULL));
    tokscope_plant_panic(3);
    FAILS(tokscope_generate(model, request, NULL, NULL, &completion), HOOK, "planted");
    check_story(model);

    tokscope_plant_panic(1);
    tokscope_request_free(request);
    tokscope_plant_panic(1);
    tokscope_model_free(model);
}
