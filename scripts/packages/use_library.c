/* Usage: use_library MODEL PROMPT COUNT. A user's program: prints a line of ids, then the text. */

#include <stdio.h>
#include <stdlib.h>
#include <tokscope.h>

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    tokscope_model *model = NULL;
    tokscope_request *request = NULL;
    tokscope_completion *completion = NULL;

    int failed = tokscope_model_load(argv[1], "{\"exact\": true}", NULL, NULL, &model)
        || tokscope_request_new(&request)
        || tokscope_request_set_text(request, "prompt", argv[2])
        || tokscope_request_set_int(request, "max_tokens", atoi(argv[3]))
        || tokscope_request_set_float(request, "temperature", 0)
        || tokscope_generate(model, request, NULL, NULL, &completion);
    if (failed) {
        fprintf(stderr, "error: %s\n", tokscope_last_error());
    } else {
        for (size_t i = 0; i < completion->token_count; i++) printf("%u ", completion->tokens[i]);
        printf("\n%s", completion->text);
    }

    tokscope_completion_free(completion);
    tokscope_request_free(request);
    tokscope_model_free(model);
    return failed;
}
