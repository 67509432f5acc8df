// Drives BytePS's core: gives each sum its keys, and runs the sums one at a time.
#include "worker.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <future>

#include "byteps/common/global.h"
#include "byteps/common/operations.h"
#include "send_window.h"

namespace byteps::common {
// One turn of each of the core's loops, which its headers leave out.
bool RunPushLoopOnce();
bool RunPullLoopOnce();
}  // namespace byteps::common

namespace byteps_host {
namespace {

namespace bps = byteps::common;

// A piece makes up to three requests, and ps-lite, as edited, tracks 65,536 at a time.
constexpr size_t kMaxPieces = 16384;
constexpr size_t kSmallestClass = 256;

size_t PieceBytes() { return bps::BytePSGlobal::GetPartitionBound(); }

// A key is bound to one length for good. Eight lengths to each doubling keep the keys few, at
// the price of up to an eighth of padding.
size_t SizeClass(size_t bytes) {
  size_t step = kSmallestClass;
  while (step * 16 < bytes) step *= 2;
  return std::min((bytes + step - 1) / step * step, PieceBytes());
}

bps::DataType CoreType(Type type) {
  switch (type) {
    case Type::kFloat32: return bps::BYTEPS_FLOAT32;
    case Type::kFloat64: return bps::BYTEPS_FLOAT64;
    case Type::kInt32: return bps::BYTEPS_INT32;
    case Type::kInt64: return bps::BYTEPS_INT64;
  }
  std::abort();
}

// The buffer that the core keeps for a key: pushes leave from it, and pulls land in it.
class KeyBuffer : public bps::Tensor {
 public:
  KeyBuffer(const bps::BPSContext& key, bps::DataType type) : key_(key), type_(type) {}
  const bps::DataType dtype() const override { return type_; }
  const void* data() const override { return key_.cpubuff; }
  int64_t size() const override { return key_.buff_len; }
  const bps::TensorShape shape() const override {
    bps::TensorShape shape;
    shape.AddDim(size() / bps::getDataTypeLength(type_));
    return shape;
  }

 private:
  const bps::BPSContext& key_;
  const bps::DataType type_;
};

// Keys are numbered in order of first use, which is the same on every rank. A first use waits
// for all the other ranks.
bps::BPSContext& KeyFor(bps::DataType type, size_t offset, size_t bytes, bool turn) {
  const size_t capacity = SizeClass(bytes);
  // Only a tensor's last piece can be short, so short ones share keys wherever they lie.
  const size_t place = capacity == PieceBytes() ? offset : 0;
  const std::string name = std::to_string(type) + "/" + std::to_string(capacity) + "/" +
                           std::to_string(place) + (turn ? "/odd" : "/even");
  bps::IsTensorDeclared(name);  // Declares it.
  bps::BPSContext& key = bps::GetContextFromName(name);
  bps::InitTensor(key, capacity, type, nullptr);
  return key;
}

std::future<void> PushPull(bps::BPSContext& key, bps::DataType type) {
  auto buffer = std::make_shared<KeyBuffer>(key, type);
  auto pulled = std::make_shared<std::promise<void>>();
  // The core's other stages carry data between GPUs and this buffer.
  auto stages = std::make_shared<std::vector<bps::QueueType>>();
  *stages = {bps::PUSH, bps::PULL};
  auto result = pulled->get_future();
  bps::EnqueueTensor(key, buffer, buffer, nullptr, CPU_DEVICE_ID, /*priority=*/0, /*version=*/0,
                     [pulled](const bps::Status&) { pulled->set_value(); }, stages);
  // Here, so that each pull follows its own push. From a thread for each loop, all the pulls queue
  // behind all the pushes, and the server's link idles until the last push is in.
  bps::RunPushLoopOnce();
  bps::RunPullLoopOnce();
  return result;
}

void Run(const Sum& sum, bool turn, SendWindow& window) {
  struct Piece {
    size_t offset, bytes;
    const char* buffer;
    std::future<void> pulled;
  };
  const bps::DataType type = CoreType(sum.type);
  const size_t count = (sum.bytes + PieceBytes() - 1) / PieceBytes();
  std::vector<Piece> pieces;
  size_t received = 0;
  auto receive = [&] {
    Piece& piece = pieces[received++];
    piece.pulled.wait();
    window.Returned(received, count, SendWindow::Clock::now());
    std::memcpy(sum.output + piece.offset, piece.buffer, piece.bytes);
  };
  window.Started(SendWindow::Clock::now());
  for (size_t offset = 0; offset < sum.bytes; offset += PieceBytes()) {
    if (pieces.size() - received == window.size()) receive();
    const size_t bytes = std::min(PieceBytes(), sum.bytes - offset);
    bps::BPSContext& key = KeyFor(type, offset, bytes, turn);
    char* buffer = static_cast<char*>(key.cpubuff);
    std::memcpy(buffer, sum.input + offset, bytes);
    std::memset(buffer + bytes, 0, key.buff_len - bytes);
    pieces.push_back({offset, bytes, buffer, PushPull(key, type)});
  }
  while (received < count) receive();
}

// Sums block, so they run here and not on TensorFlow's threads.
class Runner {
 public:
  void Open() {
    std::lock_guard<std::mutex> lock(mutex_);
    open_ = true;
    thread_ = std::thread(&Runner::Loop, this);
  }

  // Returns once the sums already queued are done.
  void Close() {
    std::unique_lock<std::mutex> lock(mutex_);
    open_ = false;
    lock.unlock();
    changed_.notify_one();
    thread_.join();
  }

  bool IsOpen() const { return open_; }

  std::string Submit(Sum sum) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (!open_) return "BytePS is not running: call push_pull between init() and shutdown().";
    if (sum.bytes > kMaxPieces * PieceBytes()) {
      return "push_pull takes at most " + std::to_string(kMaxPieces * PieceBytes()) +
             " bytes, not " + std::to_string(sum.bytes) + ". Split the tensor.";
    }
    queue_.push(std::move(sum));
    lock.unlock();
    changed_.notify_one();
    return "";
  }

 private:
  void Loop() {
    SendWindow window(ps::NumServers());
    // The server answers a pull straight from the buffer that the key's next push overwrites, so
    // a fast rank can corrupt a slow rank's answer. Sums therefore use two sets of keys in turn:
    // no rank can start sum n + 2 until all have pushed n + 1, and so have received n.
    for (bool turn = false;; turn = !turn) {
      std::unique_lock<std::mutex> lock(mutex_);
      changed_.wait(lock, [this] { return !open_ || !queue_.empty(); });
      if (queue_.empty()) return;
      Sum sum = std::move(queue_.front());
      queue_.pop();
      lock.unlock();
      Run(sum, turn, window);
      sum.done();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::queue<Sum> queue_;
  std::atomic<bool> open_{false};
  std::thread thread_;
};

Runner runner;

// A worker that leaves without shutting down would hang in the core's static destructors, and
// its peers would wait for ever. Shutting down here would hang too if they are inside a sum. So
// leave at once, with a status that tells the launcher to end the job.
void LeaveIfRunning(int status, void* worker_pid) {
  if (!runner.IsOpen()) return;
  if (status == 0 && getpid() == reinterpret_cast<intptr_t>(worker_pid)) {
    std::fputs("A BytePS worker ended without calling byteps_host.shutdown().\n", stderr);
    status = 1;
  }
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

std::string Submit(Sum sum) { return runner.Submit(std::move(sum)); }

extern "C" void byteps_host_init() {
  // This is byteps_init, less the threads of its loops, which would spin.
  bps::BytePSGlobal::Init();
  bps::BytePSGlobal::GetOrInitPS();
  runner.Open();
  on_exit(LeaveIfRunning, reinterpret_cast<void*>(static_cast<intptr_t>(getpid())));
}

extern "C" void byteps_host_shutdown() {
  runner.Close();
  bps::byteps_shutdown();
}

}  // namespace byteps_host
