// Reads the part of MessagePack that LLVM writes a code object's metadata in.
#include "stand_in.h"

typedef struct {
  enum { NUMBER, TEXT, LIST, MAP } kind;
  size_t size;  // a number's value, or how many bytes, items or pairs follow
  Packed body;
} Head;

static Head wide_head(int kind, Packed value, int bytes) {
  Head head = {kind, 0, value + 1 + bytes};
  for (int at = 1; at <= bytes; at++) head.size = head.size << 8 | value[at];
  return head;
}

static Head head_of(Packed value) {
  switch (*value) {
    case 0x00 ... 0x7f: return (Head){NUMBER, *value, value + 1};
    case 0x80 ... 0x8f: return (Head){MAP, *value - 0x80, value + 1};
    case 0x90 ... 0x9f: return (Head){LIST, *value - 0x90, value + 1};
    case 0xa0 ... 0xbf: return (Head){TEXT, *value - 0xa0, value + 1};
    case 0xc2 ... 0xc3: return (Head){NUMBER, *value - 0xc2, value + 1};  // false, true
    case 0xcc ... 0xcf: return wide_head(NUMBER, value, 1 << (*value - 0xcc));
    case 0xd9 ... 0xdb: return wide_head(TEXT, value, 1 << (*value - 0xd9));
    case 0xdc ... 0xdd: return wide_head(LIST, value, 2 << (*value - 0xdc));
    case 0xde ... 0xdf: return wide_head(MAP, value, 2 << (*value - 0xde));
    default: NOTE("fault", "unknown MessagePack type %#x", *value); abort();
  }
}

static Packed skip(Packed value, size_t count) {
  while (count--) {
    Head head = head_of(value);
    size_t inside = head.kind == MAP ? 2 * head.size : head.kind == LIST ? head.size : 0;
    value = head.kind == TEXT ? head.body + head.size : skip(head.body, inside);
  }
  return value;
}

size_t number(Packed value) { return head_of(value).size; }

bool is_text(Packed value, const char *text) {
  Head head = head_of(value);
  return head.size == strlen(text) && !memcmp(head.body, text, head.size);
}

// These two return NULL where there is no such value.
Packed item(Packed list, size_t index) { return list && index < number(list) ? skip(head_of(list).body, index) : NULL; }

Packed field(Packed map, const char *key) {
  Packed pair = head_of(map).body;
  for (size_t left = number(map); left--; pair = skip(pair, 2))
    if (is_text(pair, key)) return skip(pair, 1);
  return NULL;
}
