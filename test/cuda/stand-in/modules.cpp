// Loads the images that nvrtc.cpp makes, and launches their kernels.
#include <dlfcn.h>

#include <cstring>
#include <utility>
#include <vector>

#include "image.h"
#include "streams.h"
#include "threads.h"

namespace standin {

static const size_t MAX_PARAMETER_BYTES = 4096;

struct Module {
  Card *card;
  /** Null once it is unloaded. */
  void *library;
};

struct Function {
  std::shared_ptr<Module> module;
  const Entry *entry;
};

static Table<Module> modules("modules", INVALID_HANDLE);
static auto &functions = *new std::map<Handle, Function>;

EXPORT int cuModuleLoadData(Handle *module, const char *image) {
  return call(__func__, [&] {
    Card &card = currentCard();
    char kind[8] = "", key[32] = "";
    int number = 0, capability = value("capability");
    sscanf(image, "stand-in %7[a-z]_%d %31s", kind, &number, key);
    // The driver is not told an image's length, and has no checksum. It may crash, or run the damage.
    require(imageOf(string(kind) + "_" + to_string(number), key) == string(image) + '\0',
            strcmp(kind, "compute") ? INVALID_IMAGE : INVALID_PTX, "the image is damaged");
    require(number <= capability && (strcmp(kind, "sm") || number / 10 == capability / 10), NO_BINARY_FOR_GPU,
            "the image is for another architecture");
    void *library = dlopen(libraryPath(key).c_str(), RTLD_NOW);
    if (!library) throw Failure{INVALID_IMAGE, dlerror()};
    *module = modules.add({&card, library});
  });
}

EXPORT int cuModuleUnload(Handle handle) {
  return call(__func__, [&] {
    drain(currentCard());
    auto module = modules[handle];
    modules.remove(handle);
    dlclose(module->library);
    module->library = nullptr;
  });
}

EXPORT int cuModuleGetFunction(Handle *function, Handle handle, const char *name) {
  return call(__func__, [&] {
    currentCard();
    auto module = modules[handle];
    void *entry = dlsym(module->library, (string("standin_") + name).c_str());
    if (!entry) throw Failure{NOT_FOUND, string("the module has no kernel ") + name};
    functions[ *function = newHandle()] = {module, static_cast<const Entry *>(entry)};
  });
}

EXPORT int cuLaunchKernel(Handle handle, unsigned blocks, unsigned gridY, unsigned gridZ, unsigned threads,
                          unsigned blockY, unsigned blockZ, unsigned sharedBytes, Handle stream, char **parameters,
                          void **extra) {
  return call(__func__, [&] {
    Card &card = currentCard();
    auto found = functions.find(handle);
    require(found != functions.end() && found->second.module->library, INVALID_HANDLE, "the function is not loaded");
    const Function function = found->second;
    const Entry &entry = *function.entry;
    require(function.module->card == &card, INVALID_HANDLE, "the function is another context's");
    require(blocks > 0 && blocks <= INT32_MAX, INVALID_VALUE, "the number of blocks is out of range");
    require(threads > 0 && threads <= std::min(entry.maxThreads, MAX_THREADS), INVALID_VALUE,
            "the number of threads is out of range");
    require(gridY == 1 && gridZ == 1 && blockY == 1 && blockZ == 1 && sharedBytes == 0 && parameters && !extra,
            INVALID_VALUE, "the stand-in has only one dimension, static shared memory and a list of parameters");
    require(entry.parameterBytes <= MAX_PARAMETER_BYTES, INVALID_VALUE, "the parameter is too large");
    const std::vector<char> parameter(parameters[0], parameters[0] + entry.parameterBytes);
    enqueue(stream, string("kernel ") + entry.name, [=, &card] {
      require(function.module->library, ILLEGAL_ADDRESS, "its module has been unloaded");
      if (int code = std::exchange(value("fatal"), 0)) throw Failure{code};
      watchAccesses(card, *function.entry, parameter.data());
      runGrid(*function.entry, parameter.data(), blocks, threads);
    });
  });
}

}  // namespace standin
