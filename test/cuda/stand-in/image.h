// What the stand-in's NVRTC hands to its driver in place of a cubin or PTX.
#pragma once
#include "machine.h"

namespace standin {

/** `target` is as NVRTC's option spells it, such as sm_90, and `key` names the shared library that g++ made. */
string imageOf(const string &target, const string &key);
string libraryPath(const string &key);

}  // namespace standin
