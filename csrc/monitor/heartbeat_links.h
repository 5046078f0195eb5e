#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "monitor/socket.h"

namespace bucketred::monitor {

using Seconds = std::chrono::duration<double>;

// All that travels on a line: numbers, of one size.
struct Message {
  static constexpr uint32_t kHello = 0, kBeat = 1;  // Other kinds are the listener's.

  // In place of a hello, from a caller that only wants the listener's answer. That is a text, 16
  // bytes to a message, whose detail is the number of bytes that are left, its own included.
  static constexpr uint32_t kQuestion = 0x100, kAnswer = 0x101;

  uint32_t kind;
  uint32_t detail;
  uint64_t token;
  uint64_t value;
};

// Tells whether other processes are there, beside the data path. Any thread may use it.
//
// [Note: lines]
// To watch a process is to hold a TCP connection to it. The kernel closes that when the process
// ends, however it ends. A frozen or cut-off one closes nothing, so with a timeout each also sends
// heartbeats to its watchers. They come from a thread that needs no GIL and waits for nothing, so a
// rank may be as slow as it likes. Silence counts only while this thread runs: a job that is
// suspended as a whole, and goes on, has lost nobody.
class HeartbeatLinks {
 public:
  enum class Cause {
    closed,
    refused,  // It was never reached.
    silent,
  };

  // The thread of the lines calls it. It may call `tell`.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_loss(uint64_t token, Cause cause) = 0;
    virtual void on_message(const Message& message) = 0;

    // It must not use the lines.
    virtual std::string answer() { return ""; }

    // Gets the time that the thread has seen pass, and returns whether to be called again soon.
    virtual bool on_tick(Seconds) { return false; }
  };

  // A caller that does not begin with the secret is not listened to.
  HeartbeatLinks(uint64_t secret, uint64_t token, std::optional<Seconds> timeout,
                 Listener& listener);
  ~HeartbeatLinks() { close(); }

  const std::string& address() const { return address_; }

  // From now on it watches these, by token. One that it drops loses its line to this process too.
  void watch(const std::map<uint64_t, std::string>& addresses);

  // To all that it watches, and all that watch it. It never blocks.
  void tell(const Message& message);

  // Not from the listener.
  void close();

 private:
  struct Line {
    Socket socket;
    std::optional<uint64_t> token;  // Unknown for a caller, until its hello.
    bool is_watched;
    bool is_connected;
    std::string outbox = {}, inbox = {};
    Seconds silence = {};
    bool is_closed = false;
  };

  struct News {
    std::vector<Message> messages;
    std::vector<std::pair<uint64_t, Cause>> losses;
  };

  void run();
  std::optional<Seconds> beat_interval() const;
  bool accept_callers();
  void serve(Line& line, News& news);
  void receive(Line& line, News& news);
  void answer(Line& line);
  void lose(Line& line, int error, News& news);
  static void post(Line& line, const Message& message);
  static void flush(Line& line);
  void wake() const;

  const uint64_t secret_, token_;
  const std::optional<Seconds> timeout_;
  Listener& listener_;
  const int process_id_;
  Socket door_, bell_;
  const std::string address_;

  std::mutex mutex_;
  std::list<Line> lines_;
  std::set<uint64_t> watched_;  // Also those that are lost.
  bool is_closing_ = false;
  std::once_flag closed_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace bucketred::monitor
