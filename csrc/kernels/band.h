// Which keys a query sees. Full attention, causal attention and a window are three values of one type.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/types.h"

namespace engine {

// Places in a sequence. It is empty unless begin < end.
struct Range {
  int begin, end;

  HOST_DEVICE int size() const { return end - begin; }
  HOST_DEVICE bool holds(int place) const { return begin <= place && place < end; }
  // Begun at the multiple of `tile` before.
  HOST_DEVICE Range aligned(unsigned tile) const { return {int(begin / tile * tile), end}; }
};

// A query sees its own key, the `left` keys before it and the `right` keys after it.
struct Band {
  static constexpr int kAll = 1 << 29;  // a place plus this still fits an int

  int left = kAll, right = kAll;

  static Band of(bool causal, std::optional<int64_t> window) {
    const int reach = std::min<int64_t>(window.value_or(kAll), kAll);
    return {reach, causal ? 0 : reach};
  }

  HOST_DEVICE bool is_causal() const { return right == 0; }
  HOST_DEVICE bool has_window() const { return left != kAll; }
  HOST_DEVICE bool is_full() const { return right == kAll; }
  HOST_DEVICE bool sees(int query, int key) const { return key >= query - left && key <= query + right; }

  // The keys that any of `count` queries from `first` on sees, in a sequence that holds `first`.
  HOST_DEVICE Range keys_of(int first, int count, int length) const {
    const int end = first + count + right;
    return {first > left ? first - left : 0, end < length ? end : length};
  }
  // Likewise, the queries that see any of those keys.
  HOST_DEVICE Range queries_of(int first, int count, int length) const {
    return transposed().keys_of(first, count, length);
  }
  // With the roles of queries and keys exchanged.
  HOST_DEVICE Band transposed() const { return {right, left}; }
};

}  // namespace engine
