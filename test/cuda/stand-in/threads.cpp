// Each thread of a block is a fiber, which runs until it ends or meets a barrier or a shuffle. A warp goes on alone for
// as long as it can, and the order changes from grid to grid, so that a missing barrier gives a wrong value.
#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

#include "memory.h"

extern "C" {
__attribute__((visibility("default"))) standin::Index threadIdx, blockIdx;
}

namespace standin {

static const unsigned WARP = 32;
static const size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;

enum class State { READY, AT_BARRIER, AT_SHUFFLE, ENDED };

struct Fiber {
  /** For __builtin_setjmp. Unlike swapcontext, that makes no system call. */
  void *registers[5];
  char *stack;
  State state;
  /** Of the barrier or shuffle at which it waits. */
  int line;
  unsigned laneMask;
  uint64_t sent, received;
};

static Fiber fibers[MAX_THREADS], scheduler, *running;
static const Entry *gridsKernel;
static const void *gridsParameter;
static Failure &threadsFailure = *new Failure;

// With noipa, callers assume nothing of what happens before these return.
__attribute__((noipa)) static void resume(Fiber &fiber) { __builtin_longjmp(fiber.registers, 1); }

__attribute__((noipa)) static void transfer(Fiber &from, Fiber &to) {
  if (!__builtin_setjmp(from.registers)) resume(to);
}

static void yield(State state, int line = 0) {
  running->state = state;
  running->line = line;
  transfer(*running, scheduler);
}

static void runThreads() {
  for (;;) {
    yield(State::ENDED);
    gridsKernel->run(gridsParameter);
  }
}

/** Starts a fiber, which then runs its thread of every block to come. */
__attribute__((noipa)) static void start(Fiber &fiber) {
  if (!fiber.stack) {
    void *pages = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fiber.stack = static_cast<char *>(pages) + GUARD_BYTES;
    mprotect(fiber.stack, STACK_BYTES, PROT_READ | PROT_WRITE);
  }
  ucontext_t context;
  getcontext(&context);
  // The stacks' tops are staggered, or they would all compete for the same few cache lines.
  context.uc_stack = {fiber.stack, 0, STACK_BYTES - (&fiber - fibers) % 64 * 448};
  makecontext(&context, runThreads, 0);
  running = &fiber;
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

bool isLocal(Address address) { return address - Address(running->stack) < STACK_BYTES; }

void failThread(Failure failure) {
  threadsFailure = std::move(failure);
  yield(State::READY);
  __builtin_unreachable();
}

EXPORT void standinBarrier(int line) { yield(State::AT_BARRIER, line); }

EXPORT uint64_t standinShuffle(unsigned mask, uint64_t bits, int laneMask, int line) {
  if (mask != ~0u || unsigned(laneMask) >= WARP) failThread({LAUNCH_FAILED, "a shuffle is not of one whole warp"});
  running->sent = bits;
  running->laneMask = laneMask;
  yield(State::AT_SHUFFLE, line);
  return running->received;
}

/** Whether any of these threads waits in this state. Then all that have not ended must, and at the same line. */
static bool meet(Fiber *first, unsigned count, State state, const char *what) {
  Fiber *end = first + count, *one = std::find_if(first, end, [&](Fiber &fiber) { return fiber.state == state; });
  if (one == end) return false;
  for (Fiber *fiber = first; fiber != end; fiber++)
    if (fiber->state != State::ENDED && (fiber->state != state || fiber->line != one->line))
      throw Failure{LAUNCH_FAILED, "only some threads reach the " + string(what) + " at line " + to_string(one->line)};
  return true;
}

/** Until each lane has ended or is at a barrier. */
static void runWarp(Fiber *lanes, unsigned count, bool backwards) {
  for (;;) {
    for (unsigned i = 0; i < count; i++) {
      running = lanes + (backwards ? count - 1 - i : i);
      if (running->state == State::ENDED) continue;
      threadIdx = {unsigned(running - fibers), 0, 0};
      transfer(scheduler, *running);
      if (running->state != State::READY) continue;
      string where = ", in thread " + to_string(threadIdx.x) + " of block " + to_string(blockIdx.x);
      throw Failure{threadsFailure.code, threadsFailure.reason + where};
    }
    if (!meet(lanes, count, State::AT_SHUFFLE, "shuffle")) return;
    for (unsigned lane = 0; lane < count; lane++) {
      unsigned other = lane ^ lanes[lane].laneMask;
      if (other < count && lanes[other].state != State::ENDED) lanes[lane].received = lanes[other].sent;
      else fillWithGarbage(&lanes[lane].received, sizeof(uint64_t));
    }
  }
}

static void runBlock(unsigned threads, bool backwards) {
  const unsigned warps = (threads + WARP - 1) / WARP;
  for (unsigned i = 0; i < threads; i++) fibers[i].state = State::READY;
  do {
    for (unsigned i = 0; i < warps; i++) {
      unsigned first = WARP * (backwards ? warps - 1 - i : i);
      runWarp(fibers + first, std::min(WARP, threads - first), backwards);
    }
  } while (meet(fibers, threads, State::AT_BARRIER, "barrier"));
}

void runGrid(const Entry &kernel, const void *parameter, unsigned blocks, unsigned threads) {
  // A grid that fails leaves fibers in the middle of its kernel.
  for (unsigned i = 0; i < threads; i++)
    if (fibers[i].state != State::ENDED) start(fibers[i]);
  gridsKernel = &kernel;
  gridsParameter = parameter;
  fillWithGarbage(kernel.shared, kernel.end - kernel.shared);
  const bool lastBlockFirst = draw(2), lastThreadFirst = draw(2);
  for (unsigned i = 0; i < blocks; i++) {
    blockIdx = {lastBlockFirst ? blocks - 1 - i : i, 0, 0};
    runBlock(threads, lastThreadFirst);
  }
}

}  // namespace standin
