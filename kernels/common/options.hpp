// Run-time options travel as text, "split_k=4 reduction=stream_k", so that a family adds one
// without touching the ABI, and results, manifests and callers all spell it alike.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "common/kernel.hpp"

namespace gemmery {

// One row of the table that read_options takes. A template that includes options.hpp.j2 gets a
// struct that builds the table from family.py.
struct Option {
  const char* name;
  int* value;
  int least, most;
  const char* const* words = nullptr;  // If given, the value is an index into these.
  // Words such as "auto" that may stand in place of a number. The list ends in null, and its words
  // give 0, -1 and so on.
  const char* const* special_words = nullptr;
};

// The value of an option whose choices are words.
struct Word {
  const char* const* choices;
  int index;

  bool operator==(const char* word) const { return strcmp(choices[index], word) == 0; }
};

inline bool spells(const char* text, size_t length, const char* word) {
  return strlen(word) == length && memcmp(text, word, length) == 0;
}

inline bool read_value(const Option& option, const char* text, size_t length) {
  for (int i = 0; option.special_words && option.special_words[i]; ++i)
    if (spells(text, length, option.special_words[i])) return *option.value = -i, true;
  long value = 0;
  if (option.words) {
    while (value <= option.most && !spells(text, length, option.words[value])) ++value;
  } else {
    char* end;
    value = strtol(text, &end, 10);
    if (length == 0 || end != text + length) return false;
  }
  *option.value = int(value);
  return option.least <= value && value <= option.most;
}

// A later setting overrides an earlier one.
inline Status read_options(const char* text, const Option* options, int count) {
  while (text && *(text += strspn(text, " "))) {
    const size_t length = strcspn(text, " "), name_length = strcspn(text, "= ");
    const Option* option = options;
    while (option < options + count && !spells(text, name_length, option->name)) ++option;
    if (option == options + count)
      return fail(GEMMERY_UNSUPPORTED, "option: this kernel has no option '%.*s'", int(name_length),
                  text);
    if (name_length == length ||
        !read_value(*option, text + name_length + 1, length - name_length - 1))
      return fail(GEMMERY_INVALID, "option: '%.*s' is not a value that %s takes", int(length), text,
                  option->name);
    text += length;
  }
  return GEMMERY_OK;
}

}  // namespace gemmery
