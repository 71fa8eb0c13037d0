// Writes a tokscope trace from C99 or C++, with nothing but the standard library.
//
//   tokscope_trace trace;
//   tokscope_trace_init(&trace, "f32");                       // How the engine rounds.
//   for (each chunk of the prompt, and each decoded token) {
//       tokscope_trace_tokens(&trace, ids, count);
//       tokscope_trace_rows(&trace, "embed", x, count, hidden);
//       tokscope_trace_layer(&trace, layer, "q", q, count, heads * head_size);
//   }
//   if (tokscope_trace_save(&trace, "trace.safetensors")) puts(trace.error);
//   tokscope_trace_free(&trace);
//
// Rows are copied, and held in memory until the end. After an error every call does nothing, so
// only the result of saving needs a check. A NULL trace turns recording off. Use a trace from one
// thread at a time.

#ifndef TOKSCOPE_TRACE_H
#define TOKSCOPE_TRACE_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum { TOKSCOPE_I32, TOKSCOPE_F32, TOKSCOPE_F16, TOKSCOPE_BF16 } tokscope_type;

typedef struct {
    char *data;
    size_t size, capacity;
} tokscope_buffer;

typedef struct {
    tokscope_buffer name, values;
    tokscope_type type;
    size_t rows, width;  // The width is 0 for the tokens and the positions.
} tokscope_array;

typedef struct {
    tokscope_array *arrays;  // In the order of their first rows.
    size_t count, last_used;
    tokscope_buffer metadata;  // JSON members, each with a comma after it.
    char error[512];           // Empty until something fails.
} tokscope_trace;

// The interface starts at tokscope_trace_metadata. These are its parts.

static inline int tokscope_fail_(tokscope_trace *trace, const char *subject, const char *problem) {
    if (!trace->error[0]) snprintf(trace->error, sizeof trace->error, "%.250s: %.250s", subject, problem);
    return -1;
}

static inline void tokscope_put_(tokscope_trace *trace, tokscope_buffer *to, const void *data, size_t size) {
    if (trace->error[0] || !size) return;
    if (size > to->capacity - to->size) {
        size_t capacity = to->size + size + to->size / 2;
        int fits = size <= SIZE_MAX / 4 && to->size <= SIZE_MAX / 4;
        char *grown = fits ? (char *)realloc(to->data, capacity) : NULL;
        if (!grown) {
            tokscope_fail_(trace, "the trace", "out of memory; record fewer tokens or hooks");
            return;
        }
        to->data = grown;
        to->capacity = capacity;
    }
    memcpy(to->data + to->size, data, size);
    to->size += size;
}

static inline void tokscope_text_(tokscope_trace *trace, tokscope_buffer *to, const char *text) {
    tokscope_put_(trace, to, text, strlen(text));
}

// Writes text as a JSON string.
static inline void tokscope_quote_(tokscope_trace *trace, tokscope_buffer *to, const char *text) {
    tokscope_text_(trace, to, "\"");
    for (; *text; text++) {
        char escaped[8] = {*text, 0};
        if (*text == '"' || *text == '\\') snprintf(escaped, sizeof escaped, "\\%c", *text);
        if ((unsigned char)*text < 32) snprintf(escaped, sizeof escaped, "\\u%04x", (unsigned char)*text);
        tokscope_text_(trace, to, escaped);
    }
    tokscope_text_(trace, to, "\"");
}

static inline size_t tokscope_size_of_(tokscope_type type) {
    return type == TOKSCOPE_I32 || type == TOKSCOPE_F32 ? 4 : 2;
}

// Every step repeats the names in one order, so the search starts at the last one.
static inline tokscope_array *tokscope_find_(tokscope_trace *trace, const char *name) {
    for (size_t tried = 0; tried < trace->count; tried++) {
        size_t index = (trace->last_used + tried) % trace->count;
        if (!strcmp(trace->arrays[index].name.data, name)) return &trace->arrays[trace->last_used = index];
    }
    return NULL;
}

static inline void tokscope_append_(tokscope_trace *trace, const char *name, tokscope_type type,
                                    const void *values, size_t rows, size_t width) {
    if (!trace || trace->error[0] || !rows) return;
    tokscope_array *array = tokscope_find_(trace, name);
    if (!array) {
        array = (tokscope_array *)realloc(trace->arrays, (trace->count + 1) * sizeof *array);
        if (!array) {
            tokscope_fail_(trace, name, "out of memory");
            return;
        }
        trace->arrays = array;
        array += trace->last_used = trace->count++;
        memset(array, 0, sizeof *array);
        array->type = type;
        array->width = width;
        tokscope_put_(trace, &array->name, name, strlen(name) + 1);
    }
    size_t per_row = width ? width : 1;
    if (array->type != type || array->width != width)
        tokscope_fail_(trace, name, "these rows have another width or type than the earlier ones");
    if (!values || rows > SIZE_MAX / 4 / per_row)
        tokscope_fail_(trace, name, "the values are NULL, or their count is negative or too large");
    tokscope_put_(trace, &array->values, values, rows * per_row * tokscope_size_of_(type));
    array->rows += rows;
}

static inline void tokscope_check_(tokscope_trace *trace, const char *path) {
    const uint16_t one = 1;
    const tokscope_array *tokens = tokscope_find_(trace, "tokens");
    if (!*(const char *)&one) tokscope_fail_(trace, path, "big-endian machines are not supported");
    if (!tokens) tokscope_fail_(trace, path, "found no tokens; call tokscope_trace_tokens in each step");
    for (size_t index = 0; tokens && index < trace->count; index++) {
        const tokscope_array *array = &trace->arrays[index];
        if (array->rows == tokens->rows) continue;
        char problem[128];
        snprintf(problem, sizeof problem, "found %zu rows for %zu tokens; record it once for every token",
                 array->rows, tokens->rows);
        tokscope_fail_(trace, array->name.data, problem);
    }
}

// The arrays of 4-byte values lie before those of 2-byte values, so that all are aligned.
static inline void tokscope_header_(tokscope_trace *trace, tokscope_buffer *header) {
    static const char *const types[] = {"I32", "F32", "F16", "BF16"};
    tokscope_buffer order = {NULL, 0, 0};
    tokscope_text_(trace, &order, "[");
    for (size_t index = 0; index < trace->count; index++) {
        if (!trace->arrays[index].width) continue;
        tokscope_text_(trace, &order, order.size > 1 ? "," : "");
        tokscope_quote_(trace, &order, trace->arrays[index].name.data);
    }
    tokscope_put_(trace, &order, "]", 2);
    tokscope_text_(trace, header, "{\"__metadata__\":{\"format\":\"tokscope-trace\",\"version\":\"1\",");
    tokscope_put_(trace, header, trace->metadata.data, trace->metadata.size);
    tokscope_text_(trace, header, "\"order\":");
    tokscope_quote_(trace, header, trace->error[0] ? "" : order.data);
    tokscope_text_(trace, header, "}");
    free(order.data);

    size_t offset = 0;
    for (size_t size = 4; size >= 2; size /= 2)
        for (size_t index = 0; index < trace->count; index++) {
            const tokscope_array *array = &trace->arrays[index];
            if (tokscope_size_of_(array->type) != size) continue;
            char width[32] = "", fields[192];
            if (array->width) snprintf(width, sizeof width, ",%zu", array->width);
            snprintf(fields, sizeof fields, ":{\"dtype\":\"%s\",\"shape\":[%zu%s],\"data_offsets\":[%zu,%zu]}",
                     types[array->type], array->rows, width, offset, offset + array->values.size);
            offset += array->values.size;
            tokscope_text_(trace, header, ",");
            tokscope_quote_(trace, header, array->name.data);
            tokscope_text_(trace, header, fields);
        }
    tokscope_text_(trace, header, "}");
    tokscope_put_(trace, header, "       ", (8 - header->size % 8) % 8);
}

static inline int tokscope_write_(const tokscope_trace *trace, const tokscope_buffer *header, const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) return 0;
    uint64_t length = header->size;
    int is_whole = fwrite(&length, 8, 1, file) && fwrite(header->data, header->size, 1, file);
    for (size_t size = 4; size >= 2; size /= 2)
        for (size_t index = 0; is_whole && index < trace->count; index++) {
            const tokscope_array *array = &trace->arrays[index];
            if (tokscope_size_of_(array->type) == size)
                is_whole = fwrite(array->values.data, array->values.size, 1, file) == 1;
        }
    return !fclose(file) && is_whole;
}

// Adds a note in UTF-8, such as "prompt", "producer" or "kv_type". Give each key once.
static inline void tokscope_trace_metadata(tokscope_trace *trace, const char *key, const char *value) {
    if (!trace) return;
    tokscope_quote_(trace, &trace->metadata, key);
    tokscope_text_(trace, &trace->metadata, ":");
    tokscope_quote_(trace, &trace->metadata, value);
    tokscope_text_(trace, &trace->metadata, ",");
}

// The precision is any that `tokscope verify --precision` takes, or NULL for that of the rows.
static inline void tokscope_trace_init(tokscope_trace *trace, const char *precision) {
    if (!trace) return;
    memset(trace, 0, sizeof *trace);
    if (precision) tokscope_trace_metadata(trace, "precision", precision);
}

// Appends the ids of the tokens that a step reads.
static inline void tokscope_trace_tokens(tokscope_trace *trace, const int32_t *ids, size_t count) {
    tokscope_append_(trace, "tokens", TOKSCOPE_I32, ids, count, 0);
}

// Appends their positions, which is needed only if those are not 0, 1, 2 and so on.
static inline void tokscope_trace_positions(tokscope_trace *trace, const int32_t *positions, size_t count) {
    tokscope_append_(trace, "positions", TOKSCOPE_I32, positions, count, 0);
}

// Appends a row of `width` values for each of `rows` tokens, as F32, F16 or BF16.
static inline void tokscope_trace_rows_as(tokscope_trace *trace, const char *name, tokscope_type type,
                                          const void *values, size_t rows, size_t width) {
    if (!trace) return;
    if (!*name || !strcmp(name, "tokens") || !strcmp(name, "positions") || !strcmp(name, "__metadata__"))
        tokscope_fail_(trace, name, "this name is empty or reserved; use one such as layers.0.q");
    if (!width) tokscope_fail_(trace, name, "the width is 0");
    tokscope_append_(trace, name, type, values, rows, width);
}

static inline void tokscope_trace_rows(tokscope_trace *trace, const char *name, const float *values,
                                       size_t rows, size_t width) {
    tokscope_trace_rows_as(trace, name, TOKSCOPE_F32, values, rows, width);
}

// The same under the name layers.LAYER.NAME.
static inline void tokscope_trace_layer(tokscope_trace *trace, int layer, const char *name,
                                        const float *values, size_t rows, size_t width) {
    char full[256];
    if (!trace) return;
    if (snprintf(full, sizeof full, "layers.%d.%s", layer, name) >= (int)sizeof full)
        tokscope_fail_(trace, name, "the name is longer than 255 bytes");
    tokscope_trace_rows(trace, full, values, rows, width);
}

// Gives the rows recorded so far another name, which frees theirs.
static inline void tokscope_trace_rename(tokscope_trace *trace, const char *name, const char *new_name) {
    if (!trace || trace->error[0]) return;
    tokscope_array *array = tokscope_find_(trace, name);
    if (!array || tokscope_find_(trace, new_name)) {
        tokscope_fail_(trace, name, "it cannot be renamed, since it is unknown or the new name is taken");
        return;
    }
    array->name.size = 0;
    tokscope_put_(trace, &array->name, new_name, strlen(new_name) + 1);
}

// Returns 0, or else -1 with the reason in trace->error. The file appears whole or not at all.
// On Windows, where rename replaces no file, the path must be new.
static inline int tokscope_trace_save(tokscope_trace *trace, const char *path) {
    if (!trace) return 0;
    tokscope_buffer header = {NULL, 0, 0}, partial = {NULL, 0, 0};
    if (!trace->error[0]) tokscope_check_(trace, path);
    if (!trace->error[0]) tokscope_header_(trace, &header);
    tokscope_text_(trace, &partial, path);
    tokscope_put_(trace, &partial, ".partial", sizeof ".partial");
    if (!trace->error[0] && (!tokscope_write_(trace, &header, partial.data) || rename(partial.data, path))) {
        tokscope_fail_(trace, path, strerror(errno));
        remove(partial.data);
    }
    free(header.data);
    free(partial.data);
    return trace->error[0] ? -1 : 0;
}

static inline void tokscope_trace_free(tokscope_trace *trace) {
    if (!trace) return;
    for (size_t index = 0; index < trace->count; index++) {
        free(trace->arrays[index].name.data);
        free(trace->arrays[index].values.data);
    }
    free(trace->arrays);
    free(trace->metadata.data);
    memset(trace, 0, sizeof *trace);
}

#endif
