// Lets ps-lite's receiving threads sleep until their socket has a message.
//
// A blocking receive will not do, since other threads send on the same socket under one lock. So
// a receiver polls the socket's ZMQ_FD outside the lock. That descriptor signals only a change,
// and a send can consume the signal, so each sender checks for input and passes the news on.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include <cerrno>
#include <mutex>
#include <unordered_map>

#include "dmlc/logging.h"

// Every method needs the lock that guards the sockets.
class ZmqWaiter {
 public:
  ~ZmqWaiter() {
    for (auto& entry : alarms_) close(entry.second);
  }

  // Call when a receive has just found nothing. May return early.
  void Wait(void* socket, std::unique_lock<std::mutex>& lock) {
    if (!alarms_.count(socket)) alarms_[socket] = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    const int alarm = alarms_[socket];
    CHECK_GE(alarm, 0) << "eventfd: " << zmq_strerror(errno);
    pollfd watched[] = {{Option(socket, ZMQ_FD), POLLIN, 0}, {alarm, POLLIN, 0}};
    lock.unlock();
    poll(watched, 2, -1);
    eventfd_t count;
    if (watched[1].revents) eventfd_read(alarm, &count);
    lock.lock();
  }

  void AfterSend(void* socket) {
    auto alarm = alarms_.find(socket);
    if (alarm != alarms_.end() && (Option(socket, ZMQ_EVENTS) & ZMQ_POLLIN)) {
      eventfd_write(alarm->second, 1);
    }
  }

  void WakeAll() {
    for (auto& entry : alarms_) eventfd_write(entry.second, 1);
  }

 private:
  static int Option(void* socket, int name) {
    int value;
    size_t size = sizeof value;
    while (zmq_getsockopt(socket, name, &value, &size) != 0) {
      CHECK_EQ(errno, EINTR) << zmq_strerror(errno);
    }
    return value;
  }

  std::unordered_map<void*, int> alarms_;
};
