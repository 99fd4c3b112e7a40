// Streams, events, capture and graphs. Work runs inside the calls of whoever polls, and mostly as late as its order
// allows, so that a missing wait gives a wrong value.
#include "streams.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <set>
#include <vector>

namespace standin {

using std::shared_ptr;

struct Work {
  string name;
  std::function<void()> run;
};

struct Node {
  Work work;
  std::set<size_t> after;
};

struct Graph {
  Card *card;
  std::vector<Node> nodes;
};

struct Stream;

struct Capture {
  Graph graph;
  Stream *origin;
  bool isRelaxed;
  std::vector<shared_ptr<Stream>> streams;
  bool isSpoiled = false;
};

/** A place in a stream: after its first `count` entries. */
struct Mark {
  shared_ptr<Stream> stream;
  uint64_t count = 0;
};

struct Stream {
  struct Entry {
    Work work;
    Mark after;
  };
  Card *card;
  std::deque<Entry> queue;
  uint64_t finished = 0;
  shared_ptr<Capture> capture;
  /** During a capture: the nodes that the next one follows. */
  std::set<size_t> frontier;
};

struct Event {
  Card *card;
  Mark mark;
  /** If it was last recorded during a capture. */
  shared_ptr<Capture> capture;
  std::set<size_t> frontier;
};

static Table<Stream> streams("streams", INVALID_HANDLE);
static Table<Event> events("events", INVALID_HANDLE);
static Table<Graph> graphs("graphs", INVALID_VALUE), executables("executables", INVALID_VALUE);
/** The streams that may have work, destroyed ones included. */
static auto &busy = *new std::vector<shared_ptr<Stream>>;
static thread_local Capture *strictCapture = nullptr;

static Mark endOf(const shared_ptr<Stream> &stream) { return {stream, stream->finished + stream->queue.size()}; }

/** Runs what comes before a mark, and nothing else. It stops short if a card fails. */
static void runTo(const Mark &mark) {
  Stream &stream = *mark.stream;
  while (stream.finished < mark.count && !stream.card->fault) {
    auto [work, after] = std::move(stream.queue.front());
    try {
      if (after.stream) runTo(after);
      // What a card does when it waits for one that has failed is not documented. This is the worst case that ends.
      if (after.stream && after.stream->finished < after.count) throw Failure{after.stream->card->fault};
      if (work.run) work.run();
    } catch (const Failure &failure) {
      if (!failure.reason.empty()) complain(work.name + ": " + failure.reason);
      stream.card->fault = failure.code;
      return;
    }
    stream.queue.pop_front();
    stream.finished++;
  }
}

/** Now and then some stream gets ahead of the others. */
static void drift() {
  auto isIdle = [](auto &stream) { return stream->queue.empty() || stream->card->fault; };
  busy.erase(std::remove_if(busy.begin(), busy.end(), isIdle), busy.end());
  if (busy.empty() || value("hang") || draw(8)) return;
  auto stream = busy[draw(busy.size())];
  runTo({stream, stream->finished + 1 + draw(stream->queue.size())});
}

/** Throws unless the mark has been reached. */
static void poll(const Mark &mark) {
  drift();
  if (!value("hang") && draw(3)) runTo(mark);
  if (mark.stream->card->fault) throw Failure{mark.stream->card->fault};
  if (mark.stream->finished < mark.count) throw Failure{NOT_READY};
}

void drain(Card &card) {
  auto hasWork = [&](auto &stream) { return stream->card == &card && !stream->queue.empty(); };
  while (value("hang") && std::any_of(busy.begin(), busy.end(), hasWork)) {
    mutex.unlock();
    usleep(1000);
    mutex.lock();
  }
  for (auto &stream : busy)
    if (hasWork(stream)) runTo(endOf(stream));
}

static void push(const shared_ptr<Stream> &stream, Stream::Entry entry) {
  if (std::find(busy.begin(), busy.end(), stream) == busy.end()) busy.push_back(stream);
  stream->queue.push_back(std::move(entry));
  drift();
}

[[noreturn]] static void spoil(Capture &capture, int code, const char *reason) {
  capture.isSpoiled = true;
  throw Failure{code, reason};
}

void refuseDuringCapture() {
  if (strictCapture) spoil(*strictCapture, CAPTURE_UNSUPPORTED, "this thread is capturing");
}

static shared_ptr<Stream> ownStream(Handle handle) {
  Card &card = currentCard();
  auto stream = streams[handle];
  require(stream->card == &card, INVALID_HANDLE, "the stream is another context's");
  if (stream->capture && stream->capture->isSpoiled) throw Failure{CAPTURE_INVALIDATED};
  return stream;
}

void enqueue(Handle handle, const string &name, std::function<void()> run) {
  auto stream = ownStream(handle);
  if (!stream->capture) return push(stream, {{name, std::move(run)}});
  auto &nodes = stream->capture->graph.nodes;
  nodes.push_back({{name, std::move(run)}, stream->frontier});
  stream->frontier = {nodes.size() - 1};
}

EXPORT int cuStreamCreate(Handle *stream, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 1, INVALID_VALUE, "the stand-in has only non-blocking streams");
    *stream = streams.add({&currentCard()});
  });
}

EXPORT int cuStreamDestroy_v2(Handle stream) {
  return call(__func__, [&] {
    require(!ownStream(stream)->capture, ILLEGAL_STATE, "the stream is capturing");
    streams.remove(stream);
  });
}

EXPORT int cuStreamQuery(Handle handle) {
  return call(__func__, [&] {
    auto stream = ownStream(handle);
    if (stream->capture) spoil(*stream->capture, CAPTURE_UNSUPPORTED, "the stream is capturing");
    poll(endOf(stream));
  });
}

EXPORT int cuEventCreate(Handle *event, unsigned) {
  return call(__func__, [&] { *event = events.add({&currentCard()}); });
}

EXPORT int cuEventDestroy_v2(Handle event) {
  return call(__func__, [&] { events.remove(event); });
}

EXPORT int cuEventRecord(Handle eventHandle, Handle streamHandle) {
  return call(__func__, [&] {
    auto stream = ownStream(streamHandle);
    Event &event = *events[eventHandle];
    require(event.card == stream->card, INVALID_HANDLE, "the event is another context's");
    event = {event.card, endOf(stream), stream->capture, stream->frontier};
  });
}

EXPORT int cuEventQuery(Handle handle) {
  return call(__func__, [&] {
    refuseDuringCapture();
    Event &event = *events[handle];
    if (event.capture) spoil(*event.capture, CAPTURED_EVENT, "the event was recorded during a capture");
    if (event.mark.stream) poll(event.mark);
  });
}

EXPORT int cuStreamWaitEvent(Handle streamHandle, Handle eventHandle, unsigned flags) {
  return call(__func__, [&] {
    auto stream = ownStream(streamHandle);
    Event &event = *events[eventHandle];
    require(flags == 0, INVALID_VALUE, "the flags must be 0");
    // The driver allows this, and orders nothing.
    require(bool(event.mark.stream), 0, "the event has never been recorded");
    if (stream->capture && stream->capture != event.capture)
      spoil(*stream->capture, CAPTURE_ISOLATION, "the event is from outside the capture");
    if (!event.capture) return push(stream, {{"a wait"}, event.mark});
    require(!event.capture->streams.empty(), INVALID_VALUE, "the event's capture has ended");
    if (!stream->capture) event.capture->streams.push_back(stream);
    stream->capture = event.capture;
    stream->frontier.insert(event.frontier.begin(), event.frontier.end());
  });
}

EXPORT int cuStreamBeginCapture_v2(Handle handle, int mode) {
  return call(__func__, [&] {
    enum { THREAD_LOCAL = 1, RELAXED = 2 };
    auto stream = ownStream(handle);
    require(mode == THREAD_LOCAL || mode == RELAXED, INVALID_VALUE, "a global capture would fail other threads' calls");
    require(!stream->capture, ILLEGAL_STATE, "the stream is capturing already");
    stream->capture = std::make_shared<Capture>(Capture{{stream->card}, stream.get(), mode == RELAXED, {stream}});
    if (mode != RELAXED) strictCapture = stream->capture.get();
  });
}

/** Whether every node comes before the end of the stream that began the capture. */
static bool isJoined(const Capture &capture) {
  auto &nodes = capture.graph.nodes;
  std::set<size_t> joined = capture.origin->frontier;
  for (size_t i = nodes.size(); i--;)
    if (joined.count(i)) joined.insert(nodes[i].after.begin(), nodes[i].after.end());
  return joined.size() == nodes.size();
}

EXPORT int cuStreamEndCapture(Handle handle, Handle *graph) {
  return call(__func__, [&] {
    *graph = 0;
    auto capture = streams[handle]->capture;
    require(capture && capture->origin == streams[handle].get(), ILLEGAL_STATE, "the stream began no capture");
    bool joined = isJoined(*capture);
    for (auto &stream : capture->streams) stream->capture = nullptr, stream->frontier.clear();
    capture->streams.clear();
    if (!capture->isRelaxed) strictCapture = nullptr;
    currentCard();
    if (capture->isSpoiled) throw Failure{CAPTURE_INVALIDATED};
    require(joined, CAPTURE_UNJOINED, "a forked stream was not joined");
    *graph = graphs.add(std::move(capture->graph));
  });
}

EXPORT int cuGraphInstantiateWithFlags(Handle *executable, Handle graph, uint64_t flags) {
  return call(__func__, [&] {
    currentCard();
    require(flags == 0, INVALID_VALUE, "the stand-in knows no flags");
    *executable = executables.add(*graphs[graph]);
  });
}

/** A random one of the orders that a graph allows. It follows one branch for as long as it can. */
static std::vector<size_t> orderOf(const Graph &graph) {
  std::vector<size_t> order, ready, waits;
  std::vector<std::vector<size_t>> followers(graph.nodes.size());
  for (const Node &node : graph.nodes) {
    for (size_t earlier : node.after) followers[earlier].push_back(waits.size());
    if (node.after.empty()) ready.push_back(waits.size());
    waits.push_back(node.after.size());
  }
  for (size_t fresh = ready.size(); !ready.empty();) {
    auto next = ready.end() - 1 - draw(fresh ? fresh : ready.size());
    order.push_back(*next);
    ready.erase(next);
    fresh = 0;
    for (size_t follower : followers[order.back()])
      if (--waits[follower] == 0) ready.push_back(follower), fresh++;
  }
  return order;
}

EXPORT int cuGraphLaunch(Handle executable, Handle handle) {
  return call(__func__, [&] {
    auto stream = ownStream(handle);
    const Graph &graph = *executables[executable];
    require(graph.card == stream->card, INVALID_VALUE, "the graph is another context's");
    if (stream->capture) spoil(*stream->capture, CAPTURE_UNSUPPORTED, "the stream is capturing");
    for (size_t i : orderOf(graph)) push(stream, {graph.nodes[i].work});
  });
}

EXPORT int cuGraphDestroy(Handle graph) {
  return call(__func__, [&] { graphs.remove(graph); });
}

EXPORT int cuGraphExecDestroy(Handle executable) {
  return call(__func__, [&] { executables.remove(executable); });
}

}  // namespace standin
