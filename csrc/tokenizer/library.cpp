// The calls that data/tokenizers/fast/ makes through ctypes. This is a library of its own, which needs neither torch
// nor Python's headers.
#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "tokenizer/pipeline.h"

namespace engine::tokenizer {

// Strings in UTF-8, end to end.
struct Strings {
  const char* bytes;
  const int64_t* offsets;  // [count + 1]
  int64_t count;

  std::string_view operator[](int64_t at) const { return {bytes + offsets[at], size_t(offsets[at + 1] - offsets[at])}; }
};

struct Encoder {
  Pipeline pipeline;
  std::shared_mutex normalizer_lock;  // The normalizer's table grows while other threads encode.
  std::mutex caches_lock;
  std::vector<std::unique_ptr<WordCache>> idle_caches;

  std::unique_ptr<WordCache> take_cache() {
    const std::lock_guard lock(caches_lock);
    if (idle_caches.empty()) return std::make_unique<WordCache>();
    auto cache = std::move(idle_caches.back());
    idle_caches.pop_back();
    return cache;
  }

  void return_cache(std::unique_ptr<WordCache> cache) {
    const std::lock_guard lock(caches_lock);
    idle_caches.push_back(std::move(cache));
  }
};

namespace {

constexpr int64_t kBlockBytes = 1 << 15, kBytesForAThread = 1 << 17;

// The texts that a thread takes at once.
struct Block {
  int64_t first, end;
  Ids ids;
  Unknown unknown;
};

std::vector<Block> blocks_of(const Strings& texts) {
  std::vector<Block> blocks;
  for (int64_t first = 0, end = 1; end <= texts.count; ++end) {
    if (end < texts.count && texts.offsets[end] - texts.offsets[first] < kBlockBytes) continue;
    blocks.push_back({first, end, {}, {}});
    first = end;
  }
  return blocks;
}

void encode_block(Encoder& encoder, const Strings& texts, Block& block, WordCache& cache, int64_t* counts) {
  const std::shared_lock lock(encoder.normalizer_lock);
  Normalized scratch;
  for (int64_t at = block.first; at < block.end; ++at) {
    const size_t before = block.ids.size();
    const bool done = encoder.pipeline.encode(texts[at], block.ids, scratch, cache, block.unknown) &&
                      block.ids.size() - before <= texts[at].size() + 1;
    counts[at] = done ? int64_t(block.ids.size() - before) : kAbsent;
    if (!done) block.ids.resize(before);
  }
}

// Returns false if memory ran out.
bool encode_blocks(Encoder& encoder, const Strings& texts, std::vector<Block>& blocks, int64_t threads,
                   int64_t* counts) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  const auto work = [&] {
    try {
      auto cache = encoder.take_cache();
      for (size_t at; (at = next++) < blocks.size();) encode_block(encoder, texts, blocks[at], *cache, counts);
      encoder.return_cache(std::move(cache));
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  threads = std::min({threads, int64_t(blocks.size()), texts.offsets[texts.count] / kBytesForAThread});
  std::vector<std::thread> helpers;
  try {
    while (int64_t(helpers.size()) + 1 < threads) helpers.emplace_back(work);
  } catch (const std::exception&) {  // Where a process may have no more threads, fewer do the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  return !failed;
}

}  // namespace

extern "C" {

Encoder* new_encoder(int64_t prefix_space, int64_t bounded_words) {
  auto* encoder = new Encoder;
  encoder->pipeline.prefix_space = prefix_space;
  encoder->pipeline.bounded_words = bounded_words;
  return encoder;
}

void delete_encoder(Encoder* encoder) { delete encoder; }

void set_wordpiece(Encoder* encoder, const Strings* tokens, const int32_t* ids, const char* prefix, int64_t unknown,
                   int64_t most_characters) {
  auto& model = encoder->pipeline.model.emplace<WordPiece>();
  model.unknown = unknown;
  model.most_characters = most_characters;
  const size_t skipped = std::strlen(prefix);
  for (int64_t at = 0; at < tokens->count; ++at) {
    const std::string_view token = (*tokens)[at];
    model.first_pieces.set(token, ids[at]);
    if (token.substr(0, skipped) == prefix) model.later_pieces.set(token.substr(skipped), ids[at]);
  }
}

// `merges` has the ids of the two parts and of the whole, for each merge in the order of their ranks.
void set_byte_pairs(Encoder* encoder, const int32_t* byte_ids, const int32_t (*merges)[3], int64_t count) {
  auto& model = encoder->pipeline.model.emplace<BytePairs>();
  std::copy_n(byte_ids, 256, model.byte_ids);
  for (uint32_t rank = 0; rank < count; ++rank) {
    model.merges.insert(merges[rank][0], merges[rank][1], {rank, uint32_t(merges[rank][2])});
  }
}

void set_unigram(Encoder* encoder, const Strings* tokens, const double* scores, int64_t unknown) {
  auto& model = encoder->pipeline.model.emplace<Unigram>();
  model.scores.assign(scores, scores + tokens->count);
  model.unknown = unknown;
  model.lowest_score = *std::min_element(scores, scores + tokens->count);
  for (int64_t at = 0; at < tokens->count; ++at) model.pieces.set((*tokens)[at], at);
}

void add_tokens(Encoder* encoder, const Strings* tokens, const int32_t* ids, int64_t normalized) {
  Trie& trie = normalized ? encoder->pipeline.normalized_tokens : encoder->pipeline.raw_tokens;
  for (int64_t at = 0; at < tokens->count; ++at) trie.set((*tokens)[at], ids[at]);
}

void define_clusters(Encoder* encoder, const Strings* clusters, const Strings* results, const Strings* categories,
                     const uint8_t* joins) {
  const std::unique_lock lock(encoder->normalizer_lock);
  for (int64_t at = 0; at < clusters->count; ++at) {
    Normalized result{std::string((*results)[at]), std::string((*categories)[at])};
    encoder->pipeline.normalizer.define((*clusters)[at], std::move(result), joins[at]);
  }
}

// Writes the ids of all texts end to end, with room for one a byte and one more a text, and the count of each text's,
// which is -1 if it was declined. As many unknown clusters as fit go into `unknown`, each followed by the byte 0xFF.
// Returns their size in bytes, or -1 if memory ran out.
int64_t encode(Encoder* encoder, const Strings* texts, int64_t threads, uint32_t* ids, int64_t* counts, char* unknown,
               int64_t unknown_room) try {
  std::vector<Block> blocks = blocks_of(*texts);
  if (!encode_blocks(*encoder, *texts, blocks, threads, counts)) return -1;
  Unknown clusters;
  for (Block& block : blocks) {
    ids = std::copy(block.ids.begin(), block.ids.end(), ids);
    clusters.merge(block.unknown);
  }
  int64_t size = 0;
  for (std::string_view cluster : clusters) {
    if (size + int64_t(cluster.size()) >= unknown_room) break;
    size += cluster.copy(unknown + size, cluster.size());
    unknown[size++] = '\xFF';
  }
  return size;
} catch (const std::bad_alloc&) {
  return -1;
}

}  // extern "C"

}  // namespace engine::tokenizer
