// Runs a kernel's threads on the CPU.
#pragma once
#include "entry.h"
#include "machine.h"

namespace standin {

const unsigned MAX_THREADS = 1024;

/** Runs every block, one after another. Throws the Failure of the first thread that goes wrong. */
void runGrid(const Entry &kernel, const void *parameter, unsigned blocks, unsigned threads);

/** Ends the grid, from one of its threads. */
[[noreturn]] void failThread(Failure failure);

/** Whether the address is on the running thread's stack. */
bool isLocal(Address address);

/** Says whose accesses are checked from now on. */
void watchAccesses(const Card &card, const Entry &kernel, const void *parameter);

}  // namespace standin
