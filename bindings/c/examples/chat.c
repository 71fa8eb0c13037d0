#include <stdio.h>
#include <tokscope.h>

static int print_token(const tokscope_token *token, void *user_data) {
    (void)user_data;
    fputs(token->text, stdout);
    return fflush(stdout); /* Anything but 0 cancels. */
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: chat MODEL MESSAGE\n", stderr);
        return 2;
    }
    tokscope_model *model = NULL;
    tokscope_request *request = NULL;
    tokscope_completion *completion = NULL;

    int failed = tokscope_model_load(argv[1], NULL, NULL, NULL, &model)
        || tokscope_request_new(&request)
        || tokscope_request_add_message(request, "user", argv[2])
        || tokscope_request_set_int(request, "max_tokens", 32)
        || tokscope_request_set_float(request, "temperature", 0)
        || tokscope_generate(model, request, print_token, NULL, &completion);
    if (failed) {
        fprintf(stderr, "error: %s\n", tokscope_last_error());
    } else {
        puts(completion->finish_reason == TOKSCOPE_FINISH_LENGTH ? "..." : "");
    }

    tokscope_completion_free(completion);
    tokscope_request_free(request);
    tokscope_model_free(model);
    return failed;
}
