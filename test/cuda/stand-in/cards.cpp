// The driver's functions for cards, contexts and statuses.
#include <cstdio>

#include "streams.h"

namespace standin {

static Card cards[16];
static bool isInitialized = false;
static thread_local Card *threadsCard = nullptr;

static Card &cardAt(int device) {
  require(isInitialized, NOT_INITIALIZED, "cuInit has not succeeded");
  if (device < 0 || device >= value("cards")) throw Failure{INVALID_DEVICE};
  return cards[device];
}

Card &cardOf(Handle context) {
  for (Card &card : cards)
    if (context == Handle(&card) && card.retained) return card;
  throw Failure{INVALID_CONTEXT, "the context is not a live one"};
}

Card &currentCard() {
  require(threadsCard, INVALID_CONTEXT, "this thread has no current context");
  Card &card = cardOf(Handle(threadsCard));
  if (card.fault) throw Failure{card.fault};
  return card;
}

EXPORT int cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0, INVALID_VALUE, "the flags must be 0");
    if (value("cards") == 0) throw Failure{NO_DEVICE};
    isInitialized = true;
  });
}

EXPORT int cuDriverGetVersion(int *version) {
  *version = 13000;
  return 0;
}

EXPORT int cuGetErrorName(int code, const char **name) {
#define SAME(NAME) std::pair<int, const char *>(NAME, "CUDA_ERROR_" #NAME)
#define STREAM(NAME) std::pair<int, const char *>(NAME, "CUDA_ERROR_STREAM_" #NAME)
  static const std::pair<int, const char *> NAMES[] = {
      {0, "CUDA_SUCCESS"},
      SAME(INVALID_VALUE),
      SAME(OUT_OF_MEMORY),
      SAME(NOT_INITIALIZED),
      SAME(NO_DEVICE),
      SAME(INVALID_DEVICE),
      SAME(INVALID_IMAGE),
      SAME(INVALID_CONTEXT),
      SAME(NO_BINARY_FOR_GPU),
      SAME(INVALID_PTX),
      SAME(INVALID_HANDLE),
      SAME(PEER_ACCESS_UNSUPPORTED),
      SAME(ILLEGAL_STATE),
      SAME(NOT_FOUND),
      SAME(NOT_READY),
      SAME(ILLEGAL_ADDRESS),
      SAME(MISALIGNED_ADDRESS),
      SAME(PEER_ACCESS_ALREADY_ENABLED),
      SAME(LAUNCH_FAILED),
      SAME(CAPTURED_EVENT),
      STREAM(CAPTURE_UNSUPPORTED),
      STREAM(CAPTURE_UNJOINED),
      STREAM(CAPTURE_INVALIDATED),
      STREAM(CAPTURE_ISOLATION),
  };
  *name = nullptr;
  for (auto [known, text] : NAMES)
    if (known == code) *name = text;
  return *name ? 0 : INVALID_VALUE;
}

EXPORT int cuDeviceGetCount(int *count) {
  return call(__func__, [&] {
    cardAt(0);
    *count = value("cards");
  });
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
  return call(__func__, [&] { *device = &cardAt(ordinal) - cards; });
}

EXPORT int cuDeviceGetName(char *name, int length, int device) {
  return call(__func__, [&] {
    cardAt(device);
    snprintf(name, length, "Stand-in card");
  });
}

EXPORT int cuDeviceGetAttribute(int *result, int attribute, int device) {
  return call(__func__, [&] {
    enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    cardAt(device);
    if (attribute == CAPABILITY_MAJOR) *result = value("capability") / 10;
    else if (attribute == CAPABILITY_MINOR) *result = value("capability") % 10;
    else throw Failure{INVALID_VALUE, "the stand-in lacks attribute " + to_string(attribute)};
  });
}

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  return call(__func__, [&] {
    cardAt(device);
    *bytes = value("memoryBytes");
  });
}

EXPORT int cuDevicePrimaryCtxRetain(Handle *context, int device) {
  return call(__func__, [&] {
    Card &card = cardAt(device);
    if (card.fault) throw Failure{card.fault};
    card.retained++;
    value("contexts")++;
    *context = Handle(&card);
  });
}

/** Unlike the driver, the last release frees nothing, so that the counters show what was left behind. */
EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
  return call(__func__, [&] {
    Card &card = cardAt(device);
    require(card.retained, INVALID_CONTEXT, "the context is not retained");
    if (card.retained == 1) drain(card);
    if (--card.retained == 0) card.reachesPeers = false;
    value("contexts")--;
  });
}

EXPORT int cuCtxSetCurrent(Handle context) {
  return call(__func__, [&] { threadsCard = context ? &cardOf(context) : nullptr; });
}

EXPORT int cuCtxEnablePeerAccess(Handle peer, unsigned flags) {
  return call(__func__, [&] {
    Card &card = currentCard();
    require(flags == 0, INVALID_VALUE, "the flags must be 0");
    if (&cardOf(peer) == &card || !value("peerAccess")) throw Failure{PEER_ACCESS_UNSUPPORTED};
    if (card.reachesPeers) throw Failure{PEER_ACCESS_ALREADY_ENABLED};
    card.reachesPeers = true;
  });
}

}  // namespace standin
