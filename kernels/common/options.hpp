// Run-time options travel as text, "split_k=4 reduction=stream_k", so that a family adds one
// without touching the ABI, and results, manifests and callers all spell it alike.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "common/kernel.hpp"

namespace gemmery {

struct Option {
  const char* name;
  int* value;
  int least, most;
  const char* const* words = nullptr;  // where given, the value is an index into these
};

inline bool spells(const char* text, size_t length, const char* word) {
  return strlen(word) == length && memcmp(text, word, length) == 0;
}

inline bool read_value(const Option& option, const char* text, size_t length) {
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
