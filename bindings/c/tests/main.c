/* Runs the tests. With --leak it forgets one result instead, which the leak checker must find. */
#include "check.h"

void check(bool holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    fprintf(stderr, "the last error: %s\n", tokscope_last_error());
    exit(1);
}

tokscope_request *new_request(const char *prompt) {
    tokscope_request *request;
    OK(tokscope_request_new(&request));
    if (prompt) OK(tokscope_request_set_text(request, "prompt", prompt));
    OK(tokscope_request_set_int(request, "max_tokens", 12));
    OK(tokscope_request_set_float(request, "temperature", 0));
    return request;
}

tokscope_completion *run(const tokscope_model *model, const tokscope_request *request) {
    tokscope_completion *completion;
    OK(tokscope_generate(model, request, NULL, NULL, &completion));
    return completion;
}

void check_story(const tokscope_model *model) {
    tokscope_request *request = new_request("Once upon");
    tokscope_completion *completion = run(model, request);
    CHECK(strcmp(completion->text, STORY) == 0);
    tokscope_completion_free(completion);
    tokscope_request_free(request);
}

static void count_warning(const char *text, void *count) {
    *(int *)count += strstr(text, "no chat template") != NULL;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--leak") == 0) {
        for (int i = 0; i < 3; i++) new_request("forgotten");
        return 0;
    }
    if (argc > 1) CHECK(strcmp(tokscope_version(), argv[1]) == 0);
    CHECK(strcmp(tokscope_last_error(), "") == 0);

    tokscope_model *model;
    int warnings = 0;
    OK(tokscope_model_load(MODEL, "{\"threads\": 2, \"context\": 1024}", count_warning, &warnings, &model));
    test_generation(model);
    CHECK(warnings == 1);
    test_hooks(model);
    test_threads(model);
    test_errors(model);

    tokscope_info *info;
    OK(tokscope_model_info(model, &info));
    tokscope_model_free(model);
    /* A result outlives its model. */
    CHECK(info->context == 1024 && info->vocab_size == 445 && strstr(info->json, "\"threads\":2"));
    CHECK(strcmp(info->hooks[0].name, "embed") == 0 && info->hooks[0].width == 256);
    CHECK(strcmp(info->hooks[info->hook_count - 1].name, "logits") == 0);
    tokscope_info_free(info);

    test_panics();
    puts("the C tests passed");
    return 0;
}
