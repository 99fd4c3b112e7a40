// NVRTC, by g++. Each program becomes a shared library, which is kept beside the stand-in under the hash of its source.
// If STANDIN_SOURCES names a folder, each source is also left there, with its options as a first line.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "image.h"

namespace standin {

enum { NVRTC_INVALID_PROGRAM = 4, NVRTC_INVALID_OPTION = 5, NVRTC_COMPILATION = 6 };
static const int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

struct Program {
  string source, log, cubin, ptx;
};

static Table<Program> programs("programs", NVRTC_INVALID_PROGRAM);

static string hashOf(const string &text) { return to_string(std::hash<string>()(text)); }

/** The folder of this library, whichever link it was loaded by. */
static string home() {
  Dl_info self;
  dladdr(reinterpret_cast<void *>(home), &self);
  char path[PATH_MAX];
  return string(path, strrchr(realpath(self.dli_fname, path), '/'));
}

string libraryPath(const string &key) { return home() + "/kernels/" + key + ".so"; }

string imageOf(const string &target, const string &key) {
  // Long enough that damage to a cache entry is likely to strike it.
  return "stand-in " + target + " " + key + " " + string(1000, '.') + hashOf(target + key) + '\0';
}

static void writeFile(const string &path, const string &text) {
  FILE *file = fopen(path.c_str(), "we");
  if (!file) return;
  fwrite(text.data(), 1, text.size(), file);
  fclose(file);
}

static string readFile(const string &path) {
  string text;
  FILE *file = fopen(path.c_str(), "re");
  for (int c; file && (c = fgetc(file)) != EOF;) text += c;
  if (file) fclose(file);
  return text;
}

static string entriesOf(const string &source) {
  string entries;
  for (size_t at = 0; (at = source.find("__global__", at)) != string::npos; at++) {
    char name[128], type[128];
    unsigned threads;
    const char *HEAD = "__global__ void __launch_bounds__(%u) %127[^(](const %127s";
    if (sscanf(source.c_str() + at, HEAD, &threads, name, type) != 3) return "\n#error a kernel has an unknown form";
    entries += "\nSTANDIN_ENTRY(" + string(name) + ", " + type + ", " + to_string(threads) + ")";
  }
  return entries;
}

/** Makes the library unless it is there. Other threads and processes may be making the same one. */
static bool build(const string &source, const string &library, string &log) {
  if (access(library.c_str(), R_OK) == 0) return true;
  const string draft = library + "." + to_string(gettid()), input = draft + ".cpp", output = draft + ".log";
  const string prelude = home() + "/prelude.h", runtime = home() + "/libstandin.so";
  writeFile(input, "#line 1 \"program.cu\"\n" + source + entriesOf(source));
  std::vector<const char *> command = {"g++",
                                       "-std=c++17",
                                       "-O0",
                                       "-w",
                                       "-pipe",
                                       "-fPIC",
                                       "-shared",
                                       "-nostdlib",
                                       "-nostdinc",
                                       "-fvisibility=hidden",
                                       "-fno-exceptions",
                                       "-fno-threadsafe-statics",
                                       "-fno-asynchronous-unwind-tables",
                                       "-fno-gnu-unique",
                                       "-fwrapv",
                                       "-fno-use-linker-plugin",
                                       "-fsanitize=thread,bounds-strict,alignment,integer-divide-by-zero",
                                       "--param=tsan-instrument-func-entry-exit=0",
                                       "-include",
                                       prelude.c_str(),
                                       input.c_str(),
                                       runtime.c_str(),
                                       "-o",
                                       draft.c_str(),
                                       nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
  // Node's own close on exec, and g++ hangs if its pipe takes their numbers.
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child;
  int status = posix_spawnp(&child, "g++", &actions, nullptr, const_cast<char **>(command.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (status == 0)
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  log = readFile(output);
  unlink(input.c_str());
  unlink(output.c_str());
  return status == 0 && rename(draft.c_str(), library.c_str()) == 0;
}

static string targetOf(const std::vector<string> &options) {
  for (const string &option : options) {
    if (option.find("--gpu-architecture=") != 0 && option.find("-arch=") != 0) continue;
    string target = option.substr(option.find('=') + 1);
    int number = atoi(target.c_str() + target.find('_') + 1);
    require(std::count(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), number), NVRTC_INVALID_OPTION,
            "the architecture is not a supported one");
    return target;
  }
  return "compute_75";
}

EXPORT int nvrtcVersion(int *major, int *minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

EXPORT int nvrtcGetNumSupportedArchs(int *count) {
  *count = std::size(ARCHITECTURES);
  return 0;
}

EXPORT int nvrtcGetSupportedArchs(int *architectures) {
  memcpy(architectures, ARCHITECTURES, sizeof ARCHITECTURES);
  return 0;
}

EXPORT int nvrtcCreateProgram(Handle *program, const char *source, const char *, int, const char **, const char **) {
  return call(__func__, [&] { *program = programs.add({source}); });
}

EXPORT int nvrtcDestroyProgram(Handle *program) {
  return call(__func__, [&] { programs.remove(*program); });
}

EXPORT int nvrtcCompileProgram(Handle handle, int count, const char **given) {
  return call(__func__, [&] {
    auto program = programs[handle];
    const std::vector<string> options(given, given + count);
    const string target = targetOf(options), key = hashOf(program->source);
    if (value("refusePrograms")) {
      program->log = "program.cu(1): error: the stand-in refuses this program";
      throw Failure{NVRTC_COMPILATION};
    }
    if (const char *folder = getenv("STANDIN_SOURCES")) {
      string line = "//";
      for (const string &option : options) line += " " + option;
      writeFile(string(folder) + "/" + key + ".cu", line + "\n" + program->source);
    }
    mutex.unlock();
    bool isBuilt = build(program->source, libraryPath(key), program->log);
    mutex.lock();
    if (!isBuilt) throw Failure{NVRTC_COMPILATION, "g++ failed\n" + program->log};
    program->ptx = imageOf("compute" + target.substr(target.find('_')), key);
    program->cubin = target.find("sm_") == 0 ? imageOf(target, key) : "";
  });
}

#define OUTPUT(Name, text)                                            \
  EXPORT int nvrtcGet##Name##Size(Handle handle, size_t *bytes) {     \
    return call(__func__, [&] { *bytes = (text).size(); });           \
  }                                                                   \
  EXPORT int nvrtcGet##Name(Handle handle, char *bytes) {             \
    return call(__func__, [&] { (text).copy(bytes, string::npos); }); \
  }
OUTPUT(ProgramLog, programs[handle]->log + '\0')
OUTPUT(CUBIN, programs[handle]->cubin)
OUTPUT(PTX, programs[handle]->ptx)

}  // namespace standin
