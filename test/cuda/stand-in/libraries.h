// What cuBLAS and cuDNN have in common.
#pragma once
#include <cstring>

#include "memory.h"
#include "streams.h"

namespace standin {

/** A library's handle. */
struct Session {
  Card *card;
  Handle stream = 0;
  /** cuBLAS keeps its workspace here. */
  Address workspace = 0;
  size_t workspaceBytes = 0;
  int mathMode = 0;
};

/** A range of device memory that a library's call reads or writes. */
struct Operand {
  Address address;
  uint64_t bytes;

  bool overlaps(const Operand &other) const {
    return bytes && other.bytes && address < other.address + other.bytes && other.address < address + bytes;
  }

  template <class T>
  T *on(const Card &card) const {
    if (bytes) reach(card, address, bytes);
    require(!bytes || address % sizeof(T) == 0, MISALIGNED_ADDRESS, "an operand is misaligned");
    return reinterpret_cast<T *>(address);
  }

  /** A workspace holds nothing of use afterwards. The start stands for all of it. */
  void scribble(const Card &card) const {
    if (bytes) fillWithGarbage(on<float>(card), std::min<size_t>(bytes, 4096));
  }
};

/** Runs the driver's part of a library's call. The library reports any failure there as `code`. */
template <class Body>
auto throughDriver(int code, Body body) {
  try {
    return body();
  } catch (const Failure &failure) {
    throw Failure{code, failure.reason};
  }
}

/** Rounds to tf32's ten bits of fraction. */
inline float toTf32(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof x);
  if (x == x) bits = (bits + 0x1000) & ~0x1fffu;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace standin
