// Checks every load and store of a kernel, to the byte. Kernels are compiled with g++'s sanitizer options, which put a
// call before each access. The functions called are these, and no sanitizer's library is involved.
#include <utility>

#include "memory.h"
#include "threads.h"

namespace standin {

static const Card *watchedCard;
static Allocation moduleRange, parameterRange;
/** Allocations that this grid has touched, which saves looking each access up. */
static Allocation touched[8];
static unsigned touchedCount;

void watchAccesses(const Card &card, const Entry &kernel, const void *parameter) {
  watchedCard = &card;
  moduleRange = {Address(kernel.image), Address(kernel.end)};
  parameterRange = {Address(parameter), Address(parameter) + kernel.parameterBytes};
  for (Allocation &allocation : touched) allocation = {};
}

__attribute__((noinline)) static void checkNewAccess(Address address, size_t bytes) {
  Failure failure;
  try {
    touched[touchedCount++ % std::size(touched)] = reach(*watchedCard, address, bytes);
    return;
  } catch (const Failure &caught) {
    failure = caught;
  }
  failThread(failure);
}

static inline void checkAccess(Address address, size_t bytes) {
  if (isLocal(address) || moduleRange.holds(address, bytes) || parameterRange.holds(address, bytes)) return;
  for (const Allocation &allocation : touched)
    if (allocation.holds(address, bytes)) return;
  checkNewAccess(address, bytes);
}

EXPORT void __tsan_init() {}
EXPORT void __tsan_read_range(Address address, size_t bytes) { checkAccess(address, bytes); }
EXPORT void __tsan_write_range(Address address, size_t bytes) { checkAccess(address, bytes); }
#define ACCESSES(bytes)                                                            \
  EXPORT void __tsan_read##bytes(Address address) { checkAccess(address, bytes); } \
  EXPORT void __tsan_write##bytes(Address address) { checkAccess(address, bytes); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

/** How the data for each of the handlers below begins. */
struct Location {
  const char *file;
  unsigned line;
};

[[noreturn]] static void failAt(const Location *at, int code, const string &what) {
  failThread({code, what + " at line " + to_string(at->line)});
}

EXPORT void __ubsan_handle_out_of_bounds(const Location *at) {
  failAt(at, ILLEGAL_ADDRESS, "an index is outside its array");
}

EXPORT void __ubsan_handle_type_mismatch_v1(const Location *at) {
  failAt(at, MISALIGNED_ADDRESS, "an access is misaligned");
}

/** A card gives some value and goes on, but C++ lets the compiler assume that this never happens. */
EXPORT void __ubsan_handle_divrem_overflow(const Location *at) {
  failAt(at, LAUNCH_FAILED, "an integer is divided by zero");
}

// Threads take turns only at barriers and shuffles, so these are atomic.
#define ATOMIC(name, result)                             \
  EXPORT uint32_t name(uint32_t *word, uint32_t given) { \
    checkAccess(Address(word), sizeof *word);            \
    return std::exchange(*word, result);                 \
  }
ATOMIC(atomicAdd, *word + given)
ATOMIC(atomicMax, std::max(*word, given))
ATOMIC(atomicOr, *word | given)

}  // namespace standin
