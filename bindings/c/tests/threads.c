/* Threads share a model, and cancel each other's requests. */
#include <pthread.h>

#include "check.h"

static void on_another_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0 && pthread_join(thread, NULL) == 0);
}

static void *cancel(void *request) {
    tokscope_request_cancel(request);
    return NULL;
}

typedef struct {
    tokscope_request *request;
    size_t rows;
} Prefill;

/* The step waits here, so the cancel surely comes in the middle of it. */
static int cancel_in_step(const tokscope_tap *tap, void *data) {
    Prefill *prefill = data;
    prefill->rows += tap->rows;
    on_another_thread(cancel, prefill->request);
    return 0;
}

static void cancels_a_prefill(const tokscope_model *model) {
    char prompt[4 * 900 + 1] = "";
    for (int i = 0; i < 900; i++) strcat(prompt, " fox");
    Prefill prefill = {new_request(prompt), 0};
    OK(tokscope_request_add_hook(prefill.request, "embed", cancel_in_step, &prefill));
    tokscope_completion *completion = run(model, prefill.request);
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_CANCELLED && completion->token_count == 0);
    CHECK(completion->prompt_token_count == 900 && prefill.rows > 0 && prefill.rows <= 128);
    tokscope_completion_free(completion);
    tokscope_request_free(prefill.request);
}

static int cancel_after_token(const tokscope_token *token, void *request) {
    (void)token;
    on_another_thread(cancel, request);
    return 0;
}

static void stays_cancelled(const tokscope_model *model) {
    tokscope_request *request = new_request("Once upon");
    tokscope_completion *completion;
    OK(tokscope_generate(model, request, cancel_after_token, request, &completion));
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_CANCELLED && strcmp(completion->text, " a") == 0);
    tokscope_completion_free(completion);

    completion = run(model, request);
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_CANCELLED && completion->token_count == 0);
    tokscope_completion_free(completion);

    tokscope_request_uncancel(request);
    completion = run(model, request);
    CHECK(strcmp(completion->text, STORY) == 0);
    tokscope_completion_free(completion);
    tokscope_request_free(request);
}

static void *tell_story(void *model) {
    CHECK(strcmp(tokscope_last_error(), "") == 0);
    check_story(model);
    FAILS(tokscope_request_new(NULL), ARGUMENT, "`result`");
    return NULL;
}

static void shares_a_model(const tokscope_model *model) {
    pthread_t threads[3];
    FAILS(tokscope_request_set_int(NULL, "seed", 1), ARGUMENT, "`request`");
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, tell_story, (void *)model) == 0);
    for (int i = 0; i < 3; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    /* Each thread has its own last error. */
    CHECK(strstr(tokscope_last_error(), "`request`"));
}

void test_threads(const tokscope_model *model) {
    cancels_a_prefill(model);
    stays_cancelled(model);
    shares_a_model(model);
}
