/* What cJSON lacks is overwritten, in a copy of the text, with JSON of the same length. So an
 * offset in the copy is also an offset in what the user wrote. */
#include "src/config/json.h"

#include "base/error.h"
#include "base/size.h"
#include "src/config/phrase.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Far beyond any real config. They bound recursion, and the quadratic searches among keys. */
enum {
    MAX_DEPTH = 32,
    MAX_KEYS = 4096,
};

typedef struct {
    const char *original;
    char *copy;
    char *next;
    char last;        /* the first character of the previous token */
    char *comma;      /* the previous token, if it was a comma after a value */
    char *line_break; /* since the previous token */
    int depth, keys;
} scanner;

static osp_status fail_at(const scanner *scan, const char *place, const char *cause) {
    size_t line = 1, column = 1;
    for (const char *c = scan->original; c < scan->original + (place - scan->copy); c++) {
        if (*c == '\n' || (*c == '\r' && c[1] != '\n')) {
            line++;
            column = 1;
        } else if ((*c & 0xC0) != 0x80) {
            column++;
        }
    }
    return FAIL(OSP_ERROR_INPUT, "line %zu, column %zu: %s", line, column, cause);
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static osp_status blank_comment(scanner *scan) {
    size_t length;
    if (starts_with(scan->next, "/*")) {
        const char *end = strstr(scan->next + 2, "*/");
        if (!end)
            return fail_at(scan, scan->next, "this comment is never closed with */");
        length = (size_t)(end + 2 - scan->next);
    } else {
        length = strcspn(scan->next, "\r\n");
    }
    memset(scan->next, ' ', length);
    scan->next += length;
    return OSP_OK;
}

/* In JSON's quotes or Python's. */
static osp_status scan_string(scanner *scan) {
    char *c = scan->next + 1;
    for (; *c != *scan->next; c++) {
        if (*c == '"')
            return fail_at(scan, scan->next, "put this string in double quotes");
        if (*c == '\0' || *c == '\n' || *c == '\r')
            return fail_at(scan, scan->next, "this string is not closed on its line");
        if (*c != '\\')
            continue;
        /* cJSON would end the string at an escaped zero, unnoticed. */
        if (!c[1] || !strchr("\"\\/bfnrtu", c[1]) || starts_with(c, "\\u0000"))
            return fail_at(scan, c, "bad escape; write a backslash as \\\\");
        c++;
    }
    *scan->next = *c = '"';
    scan->next = c + 1;
    return OSP_OK;
}

/* A number or a literal, in JSON's spelling or Python's. */
static osp_status scan_bare(scanner *scan) {
    static const char *const literals[][2] = {
        {"true", "true"}, {"false", "false"},       {"null", "null"},
        {"None", "null"}, {"Infinity", "1e999   "}, {"-Infinity", "-1e999   "},
    };
    char *start = scan->next, *end = start;
    size_t length = strcspn(start, " \t\r\n{}[]:,\"#/");
    scan->next += length;
    for (size_t i = 0; i < LENGTH(literals); i++) {
        if (length == strlen(literals[i][0]) && strncasecmp(start, literals[i][0], length) == 0) {
            memcpy(start, literals[i][1], length);
            return OSP_OK;
        }
    }
    if (*start == '-' || isdigit((unsigned char)*start))
        (void)strtod(start, &end);
    if (length > 0 && end == scan->next)
        return OSP_OK;
    phrase cause = phrase_format("%.*s is not JSON; keys and text go in straight double quotes",
                                 (int)size_max(length, 1), start);
    return fail_at(scan, start, cause.text);
}

/* DeepSpeed lets a line break stand for the comma between members. */
static void restore_comma(const scanner *scan) {
    bool after_value = !strchr("{[:,", scan->last), starts_member = !strchr("}]:,", *scan->next);
    if (after_value && starts_member && scan->depth > 0 && scan->line_break)
        *scan->line_break = ',';
}

static osp_status scan_token(scanner *scan) {
    char *token = scan->next, *comma = scan->comma;
    restore_comma(scan);
    scan->line_break = NULL;
    scan->comma = *token == ',' && !strchr("{[:,", scan->last) ? token : NULL;
    scan->last = *token;
    switch (*token) {
    case '"':
    case '\'':
        return scan_string(scan);
    case '{':
    case '[':
        if (++scan->depth > MAX_DEPTH)
            return fail_at(scan, token, phrase_format("nested over %d deep", MAX_DEPTH).text);
        break;
    case '}':
    case ']':
        scan->depth--;
        if (comma)
            *comma = ' ';
        break;
    case ':':
        if (++scan->keys > MAX_KEYS)
            return fail_at(scan, token, phrase_format("more than %d keys", MAX_KEYS).text);
        break;
    case ',':
        break;
    default:
        return scan_bare(scan);
    }
    scan->next++;
    return OSP_OK;
}

static osp_status build_tree(scanner *scan, size_t length, cJSON **tree) {
    while (*scan->next) {
        char *c = scan->next;
        if (*c == '\n' || *c == '\r')
            scan->line_break = scan->next++;
        else if (isspace((unsigned char)*c))
            scan->next++;
        else if (*c == '#' || starts_with(c, "//") || starts_with(c, "/*"))
            TRY(blank_comment(scan));
        else
            TRY(scan_token(scan));
    }
    if (!scan->last)
        return FAIL(OSP_ERROR_INPUT, "the config is empty; the least that works is {}");
    const char *stop = scan->copy;
    errno = 0;
    *tree = cJSON_ParseWithLengthOpts(scan->copy, length + 1, &stop, true);
    if (*tree)
        return OSP_OK;
    if (errno == ENOMEM)
        return FAIL_NO_MEMORY();
    if (!*stop && scan->depth > 0)
        return fail_at(scan, stop, "the text ends before its closing bracket");
    return fail_at(scan, stop, "broken JSON; look for a missing or extra comma, colon or bracket");
}

static osp_status refuse_duplicates(const cJSON *parent, const char *section) {
    for (const cJSON *member = parent->child; member; member = member->next) {
        const char *name = member->string; /* NULL in a list */
        if (name && cJSON_GetObjectItemCaseSensitive(parent, name) != member)
            return FAIL(OSP_ERROR_INPUT, "duplicate key %s; keep one of them",
                        phrase_path(section, name).text);
        if (member->child)
            TRY(refuse_duplicates(member, name ? phrase_path(section, name).text : section));
    }
    return OSP_OK;
}

osp_status json_parse(const char *text, size_t length, cJSON **tree) {
    if (starts_with(text, "\xFF\xFE") || starts_with(text, "\xFE\xFF") || strlen(text) < length)
        return FAIL(OSP_ERROR_INPUT, "the config is UTF-16 or binary; save it as JSON in UTF-8");
    if (length > JSON_MAX_BYTES)
        return FAIL(OSP_ERROR_INPUT, "over %s is too large for a config",
                    SIZE_TEXT(JSON_MAX_BYTES));
    if (starts_with(text, "\xEF\xBB\xBF")) {
        text += 3;
        length -= 3;
    }
    char *copy = strdup(text);
    if (!copy)
        return FAIL_NO_MEMORY();
    cJSON *root = NULL;
    osp_status status =
        build_tree(&(scanner){.original = text, .copy = copy, .next = copy}, length, &root);
    free(copy);
    TRY(status);
    status = cJSON_IsObject(root) ? refuse_duplicates(root, "")
                                  : FAIL(OSP_ERROR_INPUT, "a config must be a JSON object: {...}");
    if (status == OSP_OK)
        *tree = root;
    else
        cJSON_Delete(root);
    return status;
}

const cJSON *json_find(const cJSON *tree, const char *path) {
    size_t length = strcspn(path, ".");
    for (const cJSON *member = cJSON_IsObject(tree) ? tree->child : NULL; member;
         member = member->next) {
        if (strncmp(member->string, path, length) == 0 && member->string[length] == '\0')
            return path[length] ? json_find(member, path + length + 1) : member;
    }
    return NULL;
}

void json_replace(cJSON *tree, const char *path, cJSON *value) {
    const char *dot = strrchr(path, '.');
    const cJSON *parent =
        dot ? json_find(tree, phrase_format("%.*s", (int)(dot - path), path).text) : tree;
    cJSON *old = (cJSON *)json_find(tree, path);
    cJSON_free(value->string); /* a duplicate has its own */
    value->string = old->string;
    old->string = NULL;
    cJSON_ReplaceItemViaPointer((cJSON *)parent, old, value);
}
