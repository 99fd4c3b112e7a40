// What a compiled kernel and the driver both know.
#pragma once

namespace standin {

struct Index {
  unsigned x, y, z;
};

struct Entry {
  const char *name;
  void (*run)(const void *parameter);
  unsigned long parameterBytes;
  unsigned maxThreads;
  // The module lies from `image` to `end`, and its shared arrays from `shared` on.
  char *image, *shared, *end;
};

}  // namespace standin
