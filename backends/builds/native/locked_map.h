// A map that one thread may add to while others look up entries that already exist.
#pragma once

#include <mutex>
#include <unordered_map>

template <typename Key, typename Value>
class LockedMap : public std::unordered_map<Key, Value> {
 public:
  // The reference outlives the lock, which is safe because a rehash moves no value.
  Value& operator[](const Key& key) {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::unordered_map<Key, Value>::operator[](key);
  }

 private:
  std::mutex mutex_;
};
