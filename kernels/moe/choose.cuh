// A token's experts from its logits. A warp takes one token, and lane j gets choice j: the expert with the j-th largest
// logit (the lowest, among equals), and its softmax over all experts or, with RENORMALISE, over the chosen.

constexpr int OWN = cdiv(ALL_EXPERTS, 32);

struct Choice {
  u32 expert;
  float weight;
};

struct Ranked {
  u32 expert, key;
};

// Floats as integers of the same order, above 0, which is left to mean "none".
DEVICE u32 to_key(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}
DEVICE float from_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

DEVICE u32 expert_at(int i) { return 32 * i + threadIdx.x % 32; }

DEVICE Ranked rank_wide(const u32 (&keys)[OWN]) {
  Ranked own = {};
  u32 left[OWN];
  UNROLL for (int i = 0; i < OWN; i++) left[i] = keys[i];
  UNROLL for (int choice = 0; choice < TOP_K; choice++) {
    u32 key = 0, expert = 0;
    UNROLL for (int i = 0; i < OWN; i++)
      if (left[i] > key) key = left[i], expert = expert_at(i);
    const u32 best = __reduce_max_sync(~0u, key);
    expert = __reduce_min_sync(~0u, key == best ? expert : ~0u);
    UNROLL for (int i = 0; i < OWN; i++) left[i] = expert_at(i) == expert ? 0 : left[i];
    if (threadIdx.x % 32 == choice) own = {expert, best};
  }
  return own;
}

// The key of a 16-bit logit has room for its expert, so no two are equal. Less the last choice's, the keys below it wrap
// round to the top, and none needs to be struck out.
DEVICE Ranked rank_narrow(const u32 (&keys)[OWN]) {
  constexpr u32 TAG = 1023;
  u32 tagged[OWN], best = 0, own = 0;
  UNROLL for (int i = 0; i < OWN; i++) tagged[i] = keys[i] ? keys[i] & ~TAG | TAG - expert_at(i) : 0;
  UNROLL for (int choice = 0; choice < TOP_K; choice++) {
    u32 step = 0;
    UNROLL for (u32 key : tagged) step = max(step, key - best);
    best += __reduce_max_sync(~0u, step);
    if (threadIdx.x % 32 == choice) own = best;
  }
  return {~own & TAG, own >> 31 ? own & ~TAG : own | TAG};
}

template <bool WIDE>
DEVICE Choice top_choice(const void* logits, u64 token) {
  u32 keys[OWN];
  UNROLL for (int i = 0; i < OWN; i++) {
    const u64 at = token * ALL_EXPERTS + min(expert_at(i), ALL_EXPERTS - 1);
    const float logit = WIDE ? ((const float*)logits)[at] : widen<INPUT>(((const u16*)logits)[at]);
    keys[i] = expert_at(i) < ALL_EXPERTS ? to_key(logit) : 0;
  }
  const Ranked own = WIDE ? rank_wide(keys) : rank_narrow(keys);
  const float largest = from_key(__shfl_sync(~0u, own.key, 0));
  const float weight = threadIdx.x % 32 < TOP_K ? __expf(from_key(own.key) - largest) : 0.f;
  float total = RENORMALISE ? weight : 0.f;
  UNROLL for (u32 key : keys) total += !RENORMALISE && key ? __expf(from_key(key) - largest) : 0.f;
  return {own.expert, __fdividef(weight, warp_sum(total))};
}
