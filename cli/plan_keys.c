/* The table of keys as the manual's reference, or as JSON. */
#include "cli/plan.h"
#include "src/config/values.h"

#include <stdio.h>
#include <string.h>

static const char *const uses[] = {
    [KEY_HONOURED] = "honoured", [KEY_TUNING] = "honoured", [KEY_NEEDLESS] = "needless",
    [KEY_IGNORED] = "ignored",   [KEY_REFUSED] = "refused",
};

static const char *const choosers[] = {
    [AUTO_USER] = "", [AUTO_TRAINER] = "trainer", [AUTO_ENGINE] = "default"};

static void print_honoured(const config_key *key) {
    printf("| `%s` | %s | %s | %s | %s", key->path, value_expectation(key).text,
           key->fallback ? key->fallback : "", choosers[key->automatic], key->about);
    phrase spellings = {0};
    for (const config_key *other = key + 1; other->path; other++) {
        if (other->slot == key->slot)
            phrase_list(&spellings, phrase_format("`%s`", other->path).text);
    }
    printf(spellings.text[0] ? " Also spelt %s. |\n" : "%s |\n", spellings.text);
}

static void print_refused(const config_key *key) {
    phrase off = key->words ? phrase_format("%s", key->words[0]) : phrase_format("off");
    printf("| `%s` | %s%s%s | %s |\n", key->path, key->toggle ? key->toggle : "",
           key->toggle ? " " : "", off.text, key->advice ? key->advice : "");
}

static size_t section_length(const config_key *key) {
    const char *dot = strrchr(key->path, '.');
    return dot ? (size_t)(dot + 1 - key->path) : 0;
}

static bool are_alike(const config_key *a, const config_key *b) {
    size_t length = section_length(a);
    return a->use == b->use && length == section_length(b) && !strncmp(a->path, b->path, length);
}

static bool leads_its_row(const config_key *key) {
    for (const config_key *earlier = config_keys; earlier != key && earlier->path; earlier++) {
        if (are_alike(earlier, key))
            return false;
    }
    return true;
}

/* One row for each section. */
static void print_names(key_use use) {
    puts("| Section | Keys |\n|---|---|");
    for (const config_key *key = config_keys; key->path; key++) {
        if (key->use != use || !leads_its_row(key))
            continue;
        size_t length = section_length(key);
        printf(length ? "| `%.*s` |" : "| top level |", (int)length - 1, key->path);
        for (const config_key *other = key; other->path; other++) {
            if (are_alike(key, other))
                printf("%s `%s`", other == key ? "" : ",", other->path + length);
        }
        puts(" |");
    }
}

static void print_markdown(void) {
    puts("### Honoured\n\n| Key | Takes | Default | `\"auto\"` | Meaning |\n|---|---|---|---|---|");
    for (const config_key *key = config_keys; key->path; key++) {
        if (key->slot && key == key_for_slot(key->slot))
            print_honoured(key);
    }
    puts("\n### Refused\n\nThese are not built, and ignoring them would change the result.\n\n"
         "| Key | Accepted if | Otherwise |\n|---|---|---|");
    for (const config_key *key = config_keys; key->path; key++) {
        if (key->use == KEY_REFUSED)
            print_refused(key);
    }
    puts("\n### Ignored\n\nThese are not built, and cannot change the result. One warning lists "
         "those that are on.\n");
    print_names(KEY_IGNORED);
    puts("\n### Needless\n\nThe engine has no use for these. One info line lists them.\n");
    print_names(KEY_NEEDLESS);
}

void plan_report_keys(report *out) {
    if (!out->json) {
        print_markdown();
        return;
    }
    report_section(out, "keys", "Keys");
    for (const config_key *key = config_keys; key->path; key++)
        report_word(out, key->path, key->path, uses[key->use]);
}
