// What tests set and read. STANDIN_SETTINGS, as in "cards=0 seed=7", gives settings their first values.
#include <cstdio>
#include <cstdlib>

#include "machine.h"

namespace standin {

std::mutex mutex;

static std::map<string, int64_t> &firstValues() {
  auto &values = *new std::map<string, int64_t>{
      {"seed", 1},
      {"cards", 2},
      {"capability", 90},
      {"memoryBytes", 1 << 30},
      {"peerAccess", 1},
      // While it is set, no stream moves.
      {"hang", 0},
      // The next kernel to run ends with this fatal status.
      {"fatal", 0},
      // While they are set, NVRTC compiles nothing and cuDNN supports nothing.
      {"refusePrograms", 0},
      {"refuseConvolutions", 0},
  };
  // Totals so far, and then what is live.
  for (auto name :
       {"products", "convolutions", "bytesToCard", "bytesToHost", "deviceBytes", "pinnedBytes", "contexts", "streams",
        "events", "modules", "graphs", "executables", "programs", "libraryHandles", "descriptors"})
    values[name] = 0;
  const char *text = getenv("STANDIN_SETTINGS");
  char name[32];
  long long number;
  for (int length; text && sscanf(text, " %31[^=]=%lld%n", name, &number, &length) == 2; text += length)
    values.at(name) = number;
  return values;
}

int64_t &value(const string &name) {
  static auto &values = firstValues();
  return values.at(name);
}

uint32_t draw(uint32_t bound) {
  static int64_t &seed = value("seed");
  seed = uint64_t(seed) * 6364136223846793005u + 1442695040888963407u;
  return (uint64_t(seed) >> 32) * bound >> 32;
}

Handle newHandle() {
  // Wider than 32 bits, as a pointer is.
  static Handle last = Handle(0x5500) << 32;
  return last += 16;
}

static string &complaints = *new string;

void complain(const string &mistake) {
  fprintf(stderr, "CUDA stand-in: %s\n", mistake.c_str());
  complaints += mistake + "\n";
}

EXPORT int64_t standinGet(const char *name) {
  std::lock_guard<std::mutex> guard(mutex);
  return value(name);
}

EXPORT void standinSet(const char *name, int64_t number) {
  std::lock_guard<std::mutex> guard(mutex);
  value(name) = number;
}

/** The mistakes since the last call, one to a line. */
EXPORT const char *standinTakeComplaints() {
  static string taken;
  std::lock_guard<std::mutex> guard(mutex);
  taken = complaints;
  complaints.clear();
  return taken.c_str();
}

}  // namespace standin
