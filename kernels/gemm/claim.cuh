// Tiles of unequal cost, on SM 9.0. A cluster's first tile is dealt. Near the end of each, one loading thread claims the
// next from a counter in global memory, and posts it in a ring in the shared memory of the cluster's blocks:
//
//   tile of turn t + 1 = clusters + counter++,  in claims[t % TURN_SLOTS]
//
// Which cluster computes a tile depends on timing, and no sum does.

// The whole block calls this, ahead of the barrier that starts the kernel.
DEVICE void clear_claims() {
  if (threadIdx.x >= TURN_SLOTS) return;
  block_memory().claims[threadIdx.x] = 0;
  if constexpr (CLUSTER > 1) asm volatile("fence.acq_rel.cluster;" ::: "memory");
}

// A value and the turn that it belongs to travel in one word, so they need no fence.
DEVICE void post_in(int rank, u64& slot, u32 value, u32 turn) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(address_in(rank, &slot)), "l"((u64)turn << 32 | value) : "memory");
}

DEVICE u32 await_post(u64& slot, u32 turn) {
  u32 value;
  asm volatile(
      "{\n .reg .pred done;\n .reg .u32 turn;\n .reg .u64 word, start, waited;\n mov.u64 start, 0;\n"
      "AGAIN:\n ld.relaxed.cluster.shared::cta.u64 word, [%1];\n mov.b64 {%0, turn}, word;\n"
      " setp.eq.u32 done, turn, %2;\n @done bra DONE;\n"
      " mov.u64 waited, %%globaltimer;\n setp.eq.u64 done, start, 0;\n @done mov.u64 start, waited;\n sub.s64 waited, waited, start;\n"
      " setp.lt.s64 done, waited, " LONGEST_WAIT_NS ";\n @done bra AGAIN;\n trap;\n"
      "DONE:\n}" : "=&r"(value) : "r"(shared_address(&slot)), "r"(turn) : "memory");
  return __shfl_sync(~0u, value, 0);
}

// The tiles of one cluster, as each of its warps walks through them.
template <class Problem>
struct Walk : Deal {
  u32 turn = 0;

  DEVICE Walk(const Problem& problem) : Deal(problem) {}
  DEVICE bool claims() const { return Problem::CLAIMS && count > clusters(); }

  // Every other tile takes K from its end, where the operands that it shares with the one before are still in L2. That
  // spares memory's power, by which the clock is held down. The order of a sum must not follow from a claim.
  DEVICE Tile directed(Tile tile) const {
    tile.is_backwards = Problem::FORESEEN && SPLIT_K == 1 && turn % 2;
    return tile;
  }

  // Every tile makes one claim, so the last wraps the counter to 0. A warp calls this, and its first lane gets it.
  DEVICE u32 claim(const Problem& problem) const {
    if (!takes_over(problem)) await_earlier_kernels();
    return threadIdx.x % 32 ? 0 : atomicInc(problem.claim_counter(), count - 1);
  }

  DEVICE void post(u32 claimed) const {
    u64& slot = block_memory().claims[turn % TURN_SLOTS];
    UNROLL for (int rank = 0; rank < CLUSTER; rank++) post_in(rank, slot, clusters() + claimed, turn + 1);
  }

  DEVICE void advance() {
    if (claims()) index = await_post(block_memory().claims[turn % TURN_SLOTS], turn + 1);
    else Deal::advance();
    turn++;
  }
};
