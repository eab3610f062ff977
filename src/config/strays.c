/* Keys that are not in the table: notes, other tools' settings, and mistakes. A mistake is an error
 * only if the key that was meant would have changed the result or the placement. */
#include "src/config/draft.h"

#include "base/error.h"
#include "base/size.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_NAME = 63, /* longer than any name in the table */
    UNLIKE = 100,
};

typedef struct {
    phrase path; /* empty if nothing is near */
    size_t cost;
    bool matters;
} guess;

static bool is_note(const char *name) {
    return !name[0] || ispunct((unsigned char)name[0]) || strcasestr(name, "comment") ||
           strncasecmp(name, "note", 4) == 0 || strcasecmp(name, "description") == 0;
}

/* Letters added, dropped, changed or swapped with a neighbour. Case is free. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t edits[MAX_NAME + 1][MAX_NAME + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0) {
                bool changed = tolower((unsigned char)a[i - 1]) != b[j - 1];
                best = size_min(edits[i - 1][j], edits[i][j - 1]) + 1;
                best = size_min(best, edits[i - 1][j - 1] + changed);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = size_min(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = (uint8_t)best;
        }
    }
    return edits[a_length][b_length];
}

/* How far `name` is from a known name, or UNLIKE. Longer names allow more slips. */
static size_t distance(const char *name, const char *known, size_t known_length) {
    size_t length = strnlen(name, MAX_NAME);
    size_t allowed = known_length < 4 ? 0 : size_min(1 + known_length / 9, 3);
    if (length < known_length && 3 * length >= 2 * known_length && known_length > 8 &&
        strncasecmp(name, known, length) == 0)
        return size_min(known_length - length, allowed); /* cut short, as in gradient_clip */
    if (length > known_length + allowed || known_length > length + allowed)
        return UNLIKE;
    size_t edits = edit_distance(name, length, known, known_length);
    return edits <= allowed ? edits : UNLIKE;
}

/* Whether `json` would have changed anything at `path`. A key from another section must also suit
 * the value, since other tools use such names as "device" too. */
static bool would_matter(const char *path, const cJSON *json, bool same_section) {
    if (cJSON_IsObject(json) && key_is_section(path)) {
        for (const cJSON *member = json->child; member; member = member->next) {
            if (would_matter(phrase_path(path, member->string).text, member, same_section))
                return true;
        }
        return false;
    }
    const config_key *key = key_find(path);
    if (key && key->use == KEY_REFUSED)
        return value_is_on(key, json);
    if (!key || key->use != KEY_HONOURED || cJSON_IsNull(json))
        return false;
    return same_section || value_is_one_of(json, WORDS("auto")) ||
           value_read(key, json, &(setting){0}) == OSP_OK;
}

/* The key or section that a stray member of `section` most likely stands for. */
static guess guess_key(const char *section, const cJSON *member) {
    const char *dot = strrchr(member->string, '.');
    const char *name = dot ? dot + 1 : member->string;
    phrase written = phrase_path(section, member->string);
    if (key_find(written.text) || key_is_section(written.text))
        return (guess){written, 0, would_matter(written.text, member, true)};
    guess best = {.cost = UNLIKE};
    for (const config_key *key = config_keys; key->path; key++) {
        const char *sibling = key_within(key, section);
        for (const char *part = key->path; *part; part += *part == '.') {
            size_t length = strcspn(part, ".");
            bool same_section = part == sibling;
            size_t cost = 2 * distance(name, part, length) + !same_section;
            /* Any section may have a switch, so that name alone points nowhere. */
            if (cost < best.cost && (same_section || strcmp(part, "enabled") != 0)) {
                best.path = phrase_format("%.*s", (int)(part + length - key->path), key->path);
                best.cost = cost;
                best.matters = would_matter(best.path.text, member, same_section);
            }
            part += length;
        }
    }
    return best;
}

static phrase honoured_names(const char *section) {
    phrase names = {0};
    for (const config_key *key = config_keys; key->path; key++) {
        if (key_within(key, section) && (key->use == KEY_HONOURED || key->use == KEY_TUNING))
            phrase_list(&names, key_within(key, section));
    }
    return names;
}

static osp_status judge_stray(config_draft *draft, const char *section, const cJSON *member) {
    phrase path = phrase_path(section, member->string);
    /* TRL writes bucket sizes as dotted names. */
    if (key_find(path.text) && key_find(path.text)->use == KEY_NEEDLESS)
        return OSP_OK;
    guess meant = guess_key(section, member);
    bool near = meant.path.text[0];
    bool strict = strstr(section, ".params") || strcmp(section, "overspill") == 0;
    if (near && (meant.matters || strict))
        return FAIL(OSP_ERROR_INPUT, "unknown key %s, set to %s; did you mean %s%s?", path.text,
                    value_show(member).text, meant.path.text,
                    strchr(member->string, '.') ? ", written as nested sections" : "");
    if (strict)
        return FAIL(OSP_ERROR_INPUT, "unknown key %s, set to %s; %s takes %s", path.text,
                    value_show(member).text, section, honoured_names(section).text);
    if (near)
        path = phrase_format("%s (did you mean %s?)", path.text, meant.path.text);
    /* A whole section at the top is taken for another tool's. */
    if (near || section[0] || !cJSON_IsObject(member))
        phrase_list(&draft->unknown, path.text);
    return OSP_OK;
}

static osp_status check_section(config_draft *draft, const char *section, const cJSON *json) {
    for (const cJSON *member = json->child; member; member = member->next) {
        if (is_note(member->string))
            continue;
        phrase path = phrase_path(section, member->string);
        bool known = key_find(path.text), nests = key_is_section(path.text);
        if (!(known || nests) || strchr(member->string, '.'))
            TRY(judge_stray(draft, section, member));
        else if (nests && cJSON_IsObject(member))
            TRY(check_section(draft, path.text, member));
        else if (!known && !value_is_one_of(member, WORDS("null", "false", "none")))
            return FAIL(OSP_ERROR_INPUT, "%s must be a section in braces, not %s", path.text,
                        value_show(member).text);
    }
    return OSP_OK;
}

osp_status strays_check(config_draft *draft, const cJSON *tree) {
    return check_section(draft, "", tree);
}
