// Records arrays through the header as an engine would: in two chunks, then token by token.
//
//   replay OUTPUT [MISTAKE]
//
// It reads the file `tokens`, of int32, and for each line "NAME WIDTH" of standard input the file
// NAME, of floats.

#include "../tokscope_trace.h"

enum { MOST_HOOKS = 64, MOST_VALUES = 1 << 15, CHUNK = 4 };

static float values[MOST_HOOKS][MOST_VALUES];

static size_t read_words(const char *path, void *to) {
    FILE *file = fopen(path, "rb");
    if (!file) exit(3);
    size_t count = fread(to, 4, MOST_VALUES, file);
    fclose(file);
    return count;
}

int main(int count, char **arguments) {
    static int32_t ids[MOST_VALUES];
    static char names[MOST_HOOKS][64];
    size_t widths[MOST_HOOKS], hooks = 0, tokens = read_words("tokens", ids);
    for (; hooks < MOST_HOOKS && scanf("%63s %zu", names[hooks], &widths[hooks]) == 2; hooks++)
        read_words(names[hooks], values[hooks]);

    tokscope_trace trace;
    tokscope_trace_init(&trace, "f32");
    tokscope_trace_metadata(&trace, "producer", "a \"C\" engine\\\n\xc3\xa9");
    tokscope_trace_rows(NULL, "embed", values[0], 1, 1);
    for (size_t first = 0, rows; first < tokens; first += rows) {
        rows = first < 2 * CHUNK ? CHUNK : 1;
        tokscope_trace_tokens(&trace, ids + first, rows);
        for (size_t token = first; token < first + rows; token++) {
            const uint16_t one_and_a_half = 0x3fc0;
            tokscope_trace_rows_as(&trace, "a \"half\"", TOKSCOPE_BF16, &one_and_a_half, 1, 1);
        }
        for (size_t hook = 0; hook < hooks; hook++) {
            const float *from = values[hook] + first * widths[hook];
            char role[64];
            int layer;
            if (sscanf(names[hook], "layers.%d.%63s", &layer, role) == 2)
                tokscope_trace_layer(&trace, layer, role, from, rows, widths[hook]);
            else
                tokscope_trace_rows(&trace, names[hook], from, rows, widths[hook]);
        }
    }
    const char *mistake = count > 2 ? arguments[2] : "";
    if (!strcmp(mistake, "rows")) tokscope_trace_rows(&trace, names[0], values[0], 1, widths[0]);
    if (!strcmp(mistake, "width")) tokscope_trace_rows(&trace, names[0], values[0], 1, widths[0] + 1);
    if (!strcmp(mistake, "name")) tokscope_trace_rows(&trace, "tokens", values[0], 1, 1);
    int failed = tokscope_trace_save(&trace, arguments[1]);
    if (failed) fputs(trace.error, stderr);
    tokscope_trace_free(&trace);
    return failed ? 2 : 0;
}
