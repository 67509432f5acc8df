// Limits how many pieces of a sum are on their way at once.
//
// Pushes and pulls are separate TCP flows. If all the pushes are sent at once, a slow link's queue
// fills with them, the acknowledgements of the flows that come the other way wait behind them, and
// that direction stands idle. So the window holds what the last sum moved in one round trip
// and a short queue.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>

namespace byteps_host {

// The delay that is allowed beyond the link's own. At 1 Gbit/s it holds a default bucket whole.
constexpr std::chrono::milliseconds kQueue{40};

class SendWindow {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SendWindow(size_t servers) : servers_(servers), size_(2 * servers) {}

  size_t size() const { return size_; }

  void Started(Clock::time_point now) { started_ = now; }

  // Takes the count of a sum's pieces that are back, each time it rises, and that of all of them.
  void Returned(size_t back, size_t pieces, Clock::time_point now) {
    if (back == servers_) {
      // Until every server has answered once, the sum may have been waiting for a late rank.
      round_trip_ = std::min(round_trip_, now - started_);
      started_ = now;
    } else if (back == pieces && pieces > 2 * servers_) {
      const std::chrono::duration<double> taken = now - started_;
      const double fitting = (pieces - servers_) * ((round_trip_ + kQueue) / taken);
      size_ = std::max<double>(std::ceil(fitting), 2 * servers_);
    }
  }

 private:
  const size_t servers_;
  size_t size_;
  Clock::time_point started_;
  Clock::duration round_trip_ = Clock::duration::max();
};

}  // namespace byteps_host
