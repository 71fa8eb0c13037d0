/* What the tests share. They run in the repository's root. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tokscope.h>

#define MODEL "fixtures/builtin/model.gguf"
/* What `tokscope run --temp 0 -n 12` writes after "Once upon". */
#define STORY " a time, a sleepy fox lived by the harbour. One"

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == TOKSCOPE_STATUS_OK)
#define FAILS(call, kind, words) \
    CHECK((call) == TOKSCOPE_STATUS_##kind && strstr(tokscope_last_error(), words))

void check(bool holds, const char *condition, const char *file, int line);
/* Greedy, and at most 12 tokens. */
tokscope_request *new_request(const char *prompt);
tokscope_completion *run(const tokscope_model *model, const tokscope_request *request);
void check_story(const tokscope_model *model);

void test_generation(const tokscope_model *model);
void test_hooks(const tokscope_model *model);
void test_threads(const tokscope_model *model);
void test_errors(const tokscope_model *model);
void test_panics(void);

#endif
