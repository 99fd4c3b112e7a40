// Device memory, pinned memory and copies.
#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "streams.h"

namespace standin {

/** Left unused after each allocation, so that an overrun does not land in the next. */
static const size_t GAP = 1 << 16;

/** By start. Freed ones stay, and keep their addresses, so that a late use is told from a wild one. */
static auto &allocations = *new std::map<Address, Allocation>;

void fillWithGarbage(void *start, size_t bytes) {
  const uint32_t word = 0x7ff5a5a5;
  char *at = static_cast<char *>(start);
  for (; bytes >= sizeof word; at += sizeof word, bytes -= sizeof word) memcpy(at, &word, sizeof word);
  memcpy(at, &word, bytes);
}

static Allocation *allocationNear(Address address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation &found = (--after)->second;
  return address < found.end + GAP ? &found : nullptr;
}

const Allocation &reach(const Card &card, Address address, uint64_t bytes, int code) {
  const Allocation *found = allocationNear(address);
  auto fail = [&](const string &why) { return Failure{code, "an access of " + to_string(bytes) + " bytes " + why}; };
  if (!found) throw fail("is in no allocation");
  if (found->isFreed) throw fail("is in freed memory");
  if (!found->holds(address, bytes))
    throw fail("at offset " + to_string(address - found->start) + " overruns an allocation of " +
               to_string(found->end - found->start));
  if (found->card && found->card != &card && !card.reachesPeers) throw fail("is on another card");
  return *found;
}

static Address allocate(Card *card, size_t bytes) {
  require(bytes > 0, INVALID_VALUE, "an allocation of 0 bytes");
  refuseDuringCapture();
  if (card && card->usedBytes + bytes > uint64_t(value("memoryBytes"))) throw Failure{OUT_OF_MEMORY};
  void *start = mmap(nullptr, bytes + GAP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw Failure{OUT_OF_MEMORY};
  fillWithGarbage(start, bytes);
  allocations[Address(start)] = {Address(start), Address(start) + bytes, card};
  if (card) card->usedBytes += bytes;
  value(card ? "deviceBytes" : "pinnedBytes") += bytes;
  return Address(start);
}

/** As the driver does, it first waits for the work of the current card, but not for that of others. */
static void release(Address start, bool isPinned) {
  refuseDuringCapture();
  drain(currentCard());
  // Throws if that work has failed.
  currentCard();
  Allocation *found = allocationNear(start);
  require(found && found->start == start && !found->isFreed && !found->card == isPinned, INVALID_VALUE,
          "the address is not that of a live allocation of this kind");
  size_t bytes = found->end - start;
  mmap(reinterpret_cast<void *>(start), bytes + GAP, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  found->isFreed = true;
  if (found->card) found->card->usedBytes -= bytes;
  value(isPinned ? "pinnedBytes" : "deviceBytes") -= bytes;
}

EXPORT int cuMemAlloc_v2(Address *address, size_t bytes) {
  return call(__func__, [&] { *address = allocate(&currentCard(), bytes); });
}

EXPORT int cuMemHostAlloc(Address *address, size_t bytes, unsigned) {
  return call(__func__, [&] {
    currentCard();
    *address = allocate(nullptr, bytes);
  });
}

EXPORT int cuMemFree_v2(Address address) {
  return call(__func__, [&] { release(address, false); });
}

EXPORT int cuMemFreeHost(Address address) {
  return call(__func__, [&] { release(address, true); });
}

/** One end of a copy: on this card, or else in pinned memory. The stand-in copies no pageable memory. */
struct End {
  Address address;
  Card *card;

  void *check(const Card &copier, size_t bytes, int code) const {
    if (card && card->fault) throw Failure{card->fault};
    require(reach(card ? *card : copier, address, bytes, code).card == card, code,
            "an end of a copy is not where it is said to be");
    return reinterpret_cast<void *>(address);
  }
};

static void copy(End to, End from, size_t bytes, Handle stream) {
  Card &card = currentCard();
  if (bytes == 0) return;
  to.check(card, bytes, INVALID_VALUE);
  from.check(card, bytes, INVALID_VALUE);
  require(to.address >= from.address + bytes || from.address >= to.address + bytes, INVALID_VALUE, "the ends overlap");
  enqueue(stream, "a copy", [=, &card] {
    memcpy(to.check(card, bytes, ILLEGAL_ADDRESS), from.check(card, bytes, ILLEGAL_ADDRESS), bytes);
    if (!to.card || !from.card) value(to.card ? "bytesToCard" : "bytesToHost") += bytes;
  });
}

EXPORT int cuMemcpyHtoDAsync_v2(Address to, Address from, size_t bytes, Handle stream) {
  return call(__func__, [&] { copy({to, &currentCard()}, {from, nullptr}, bytes, stream); });
}

EXPORT int cuMemcpyDtoHAsync_v2(Address to, Address from, size_t bytes, Handle stream) {
  return call(__func__, [&] { copy({to, nullptr}, {from, &currentCard()}, bytes, stream); });
}

EXPORT int cuMemcpyPeerAsync(Address to, Handle toContext, Address from, Handle fromContext, size_t bytes,
                             Handle stream) {
  return call(__func__, [&] { copy({to, &cardOf(toContext)}, {from, &cardOf(fromContext)}, bytes, stream); });
}

}  // namespace standin
