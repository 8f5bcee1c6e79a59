// The heads of an attention, and where they lie in a row of its QKV: all of Q, then K, then V.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct AttentionShape {
  int heads;     // of Q
  int kv_heads;  // of K and of V; each serves a group of neighbouring heads of Q
  int head_size;

  HOST_DEVICE int group_size() const { return heads / kv_heads; }
  HOST_DEVICE int qk_heads() const { return heads + kv_heads; }
  HOST_DEVICE int qkv_heads() const { return heads + 2 * kv_heads; }

  HOST_DEVICE int64_t q_width() const { return int64_t(heads) * head_size; }
  HOST_DEVICE int64_t kv_width() const { return int64_t(kv_heads) * head_size; }
  HOST_DEVICE int64_t qk_width() const { return int64_t(qk_heads()) * head_size; }
  HOST_DEVICE int64_t qkv_width() const { return int64_t(qkv_heads()) * head_size; }

  // The K and the V that `head` of Q reads, counted among all the heads of a row.
  HOST_DEVICE int key_head(int head) const { return heads + (kv_heads == heads ? head : head / group_size()); }
  HOST_DEVICE int value_head(int head) const { return key_head(head) + kv_heads; }
};

}  // namespace engine::kernels
