/* The values of options. A bad one ends the process with a message that names `option`. */
#pragma once

#include <argp.h>
#include <stdint.h>

/* A whole number from 1 to `most`, which may be written as 1e9. */
uint64_t argument_count(struct argp_state *state, const char *option, const char *text,
                        uint64_t most);

/* A finite number above 0. */
double argument_positive(struct argp_state *state, const char *option, const char *text);

/* Bytes, or a size such as 512MiB. */
uint64_t argument_size(struct argp_state *state, const char *option, const char *text);

/* The index of `text` among `words`, which end with NULL. */
int argument_word(struct argp_state *state, const char *option, const char *text,
                  const char *const *words);
