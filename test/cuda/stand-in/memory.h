// Allocations, and who may touch them.
#pragma once
#include "machine.h"

namespace standin {

struct Allocation {
  Address start, end;
  /** Null for pinned host memory. */
  Card *card;
  bool isFreed = false;

  bool holds(Address address, uint64_t bytes) const {
    return address >= start && address <= end && bytes <= end - address;
  }
};

/** The live allocation that holds all of a range, which work on `card` may touch. Or else it throws `code`. */
const Allocation &reach(const Card &card, Address address, uint64_t bytes, int code = ILLEGAL_ADDRESS);

/** Writes what reads as NaN in float32 and float64, and as a huge integer. */
void fillWithGarbage(void *start, size_t bytes);

}  // namespace standin
