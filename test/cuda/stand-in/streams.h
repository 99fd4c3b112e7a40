// Work that runs later, in a stream's order.
#pragma once
#include <functional>

#include "machine.h"

namespace standin {

/**
 * Adds work to a stream of the current card, or to the graph that the stream is capturing. If the work throws a
 * Failure, the card has failed for good.
 */
void enqueue(Handle stream, const string &name, std::function<void()> work);

/** Runs all that is queued on a card. During a hang it waits, with the lock released. */
void drain(Card &card);

/** For the calls that only a relaxed capture allows. */
void refuseDuringCapture();

}  // namespace standin
