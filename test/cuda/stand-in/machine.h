// The state that all parts of the stand-in share. One lock guards all of it.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace standin {

using std::string;
using std::to_string;
using Address = uint64_t;
using Handle = uint64_t;

enum Code {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  PEER_ACCESS_UNSUPPORTED = 217,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  PEER_ACCESS_ALREADY_ENABLED = 704,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_UNJOINED = 904,
  CAPTURE_ISOLATION = 905,
  CAPTURED_EVENT = 907,
};

/** Thrown to end a call, or a stream's work, with this status. One with a reason is the caller's mistake. */
struct Failure {
  int code;
  string reason = "";
};

inline void require(bool holds, int code, const char *reason) {
  if (!holds) throw Failure{code, reason};
}

/** A card and its primary context. */
struct Card {
  int retained = 0;
  /** The fatal error that every later call returns. */
  int fault = 0;
  bool reachesPeers = false;
  uint64_t usedBytes = 0;
};

extern std::mutex mutex;

/** A setting or a counter, by the name that controls.cpp lists. */
int64_t &value(const string &name);
/** A seeded number below `bound`. */
uint32_t draw(uint32_t bound);
/** Notes a mistake, which fails the test even if the caller ignores the status. */
void complain(const string &mistake);

/** The calling thread's card, which has not failed. */
Card &currentCard();
Card &cardOf(Handle context);

/** Runs the body of an exported function, and returns its status. */
template <class Body>
int call(const char *name, Body body) {
  std::lock_guard<std::mutex> guard(mutex);
  try {
    body();
    return 0;
  } catch (const Failure &failure) {
    if (!failure.reason.empty()) complain(string(name) + ": " + failure.reason);
    return failure.code;
  }
}

Handle newHandle();

/** The live objects of one kind. A handle is never given out twice, so a stale one is always noticed. */
template <class T>
class Table {
 public:
  /** `kind` also names the counter of live objects. */
  Table(const char *kind, int badHandle) : kind(kind), badHandle(badHandle) {}

  Handle add(T object) {
    Handle handle = newHandle();
    objects[handle] = std::make_shared<T>(std::move(object));
    value(kind)++;
    return handle;
  }

  const std::shared_ptr<T> &operator[](Handle handle) {
    auto found = objects.find(handle);
    if (found == objects.end()) throw Failure{badHandle, to_string(handle) + " is none of the live " + kind};
    return found->second;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects.erase(handle);
    value(kind)--;
  }

 private:
  const char *kind;
  int badHandle;
  // Never destroyed, since other threads may be in a call when the process exits.
  std::map<Handle, std::shared_ptr<T>> &objects = *new std::map<Handle, std::shared_ptr<T>>;
};

}  // namespace standin
