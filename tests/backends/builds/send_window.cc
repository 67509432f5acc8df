// Sends sums through a simulated link, and prints the last one's window and time.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "send_window.h"

using byteps_host::SendWindow;
using Time = SendWindow::Clock::time_point;
using Microseconds = std::chrono::microseconds;

constexpr size_t kPieces = 128;

// Arguments: the round trip, the slowest rank's lateness, and then each sum's time for a piece.
int main(int count, char** arguments) {
  const Microseconds trip(atoi(arguments[1])), late(atoi(arguments[2]));
  SendWindow window(/*servers=*/2);
  Time now, started;
  for (int sum = 3; sum < count; ++sum) {
    std::vector<Time> back;
    size_t received = 0;
    auto receive = [&] {
      now = std::max(now, back[received++]);
      window.Returned(received, kPieces, now);
    };
    window.Started(now);
    // The ranks start the first sum together.
    Time link_free = started = now + (sum > 3 ? late : Microseconds(0));
    while (back.size() < kPieces) {
      if (back.size() - received == window.size()) receive();
      link_free = std::max(link_free, now) + Microseconds(atoi(arguments[sum]));
      back.push_back(link_free + trip);
    }
    while (received < kPieces) receive();
  }
  std::printf("%zu %ld\n", window.size(), long((now - started) / Microseconds(1)));
}
