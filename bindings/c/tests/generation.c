/* Prompts, chats, the token callback and the tokenizer. */
#include "check.h"

typedef struct {
    char text[256];
    uint32_t ids[12];
    size_t count, stop_after, with_logprobs;
} Seen;

static int keep(const tokscope_token *token, void *data) {
    Seen *seen = data;
    CHECK(strlen(token->text) == token->text_length && seen->count < 12);
    strcat(seen->text, token->text);
    seen->ids[seen->count++] = token->id;
    seen->with_logprobs += strstr(token->json, "\"top\":[{") != NULL;
    return seen->count == seen->stop_after;
}

static void streams(const tokscope_model *model) {
    tokscope_request *request = new_request("Once upon");
    OK(tokscope_request_set_int(request, "logprobs", 1));
    tokscope_completion *completion;
    Seen all = {0};
    OK(tokscope_generate(model, request, keep, &all, &completion));
    CHECK(strcmp(all.text, STORY) == 0 && strcmp(completion->text, STORY) == 0);
    CHECK(completion->text_length == strlen(STORY) && all.with_logprobs == 12);
    CHECK(completion->token_count == 12 && memcmp(completion->tokens, all.ids, sizeof all.ids) == 0);
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_LENGTH && completion->prompt_token_count == 2);
    CHECK(strstr(completion->json, "\"prompt_tokens\":[304,301]"));
    tokscope_completion_free(completion);

    Seen two = {.stop_after = 2};
    OK(tokscope_generate(model, request, keep, &two, &completion));
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_CANCELLED && two.count == 2);
    CHECK(strcmp(completion->text, " a time") == 0 && completion->token_count == 2);
    tokscope_completion_free(completion);

    OK(tokscope_request_set_json(request, "{\"prompt\": [304, 301], \"stop\": [\"sleepy\"]}"));
    completion = run(model, request);
    CHECK(completion->finish_reason == TOKSCOPE_FINISH_STOP);
    CHECK(strcmp(completion->text, " a time, a ") == 0);
    tokscope_completion_free(completion);
    tokscope_request_free(request);
}

static void chats(const tokscope_model *model) {
    tokscope_request *built = new_request(NULL), *written = new_request(NULL);
    OK(tokscope_request_add_message(built, "system", "dropped"));
    OK(tokscope_request_set_json(built, "{\"messages\": null}"));
    OK(tokscope_request_add_message(built, "system", "a \"fox\"\n"));
    OK(tokscope_request_add_message(built, "user", "\\"));
    OK(tokscope_request_set_text(built, "regex", "a fox"));
    OK(tokscope_request_set_json(
        written, "{\"choices\": [\"a fox\"], \"messages\": ["
                 "{\"role\": \"system\", \"content\": \"a \\\"fox\\\"\\n\"},"
                 "{\"role\": \"user\", \"content\": \"\\\\\"}]}"));
    tokscope_completion *first = run(model, built), *second = run(model, written);
    CHECK(strcmp(first->text, "a fox") == 0 && strcmp(second->text, "a fox") == 0);
    CHECK(first->prompt_token_count == second->prompt_token_count);
    tokscope_completion_free(first);
    tokscope_completion_free(second);
    tokscope_request_free(built);
    tokscope_request_free(written);
}

static void tokenizes(const tokscope_model *model) {
    const char bytes[] = "Once upon\0na\xc3\xafve \xf0\x9f\xa6\x8a";
    tokscope_tokens *tokens;
    tokscope_text *text;
    OK(tokscope_tokenize(model, bytes, sizeof bytes - 1, true, &tokens));
    CHECK(tokens->ids[0] == 304 && tokens->ids[1] == 301);
    OK(tokscope_detokenize(model, tokens->ids, tokens->count, &text));
    CHECK(text->length == sizeof bytes - 1 && memcmp(text->text, bytes, sizeof bytes) == 0);
    tokscope_tokens_free(tokens);
    tokscope_text_free(text);

    OK(tokscope_tokenize(model, NULL, 0, true, &tokens));
    OK(tokscope_detokenize(model, NULL, 0, &text));
    CHECK(tokens->count == 0 && text->text[0] == 0);
    tokscope_tokens_free(tokens);
    tokscope_text_free(text);
}

void test_generation(const tokscope_model *model) {
    streams(model);
    chats(model);
    tokenizes(model);
}
