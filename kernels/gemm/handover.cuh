// Two products in a row, on SM 9.0. The second starts on an SM as soon as the first has left it, and takes its first
// `groups` matrices while the first's slowest blocks still work on later ones.
//
// Both take their tiles in the order of their matrices. Each block of the first adds BLOCK_SHARE to a counter once all its
// output for those groups is written. A block of the second that finds the count short waits for the whole kernel instead.

constexpr u32 BLOCK_SHARE = 8;

DEVICE bool is_complete(const Handover& handover) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(handover.counter) : "memory");
  return __all_sync(~0u, count == BLOCK_SHARE * handover.blocks);
}

// What a warp still owes of its block's share. WARPS of its kind write the block's output, which may be none.
template <class Problem, int WARPS>
struct Debt {
  bool is_open = false;

  DEVICE Debt(const Problem& problem) {
    if constexpr (Problem::HANDS_OVER && WARPS > 0) is_open = problem.handover.groups > 0;
  }

  DEVICE void pay(const Problem& problem) {
    if constexpr (Problem::HANDS_OVER && WARPS > 0) {
      if (!is_open) return;
      if constexpr (STAGED_COLUMNS) asm volatile("cp.async.bulk.wait_group 0;\n fence.proxy.async.global;" ::: "memory");
      __syncwarp();
      asm volatile("{\n .reg .pred first;\n setp.eq.u32 first, %2, 0;\n @first red.release.gpu.global.add.u32 [%0], %1;\n}"
                   ::"l"(problem.handover.counter), "n"(BLOCK_SHARE / WARPS), "r"(threadIdx.x % 32) : "memory");
      __syncwarp();
      is_open = false;
    }
  }

  DEVICE void pay_before(const Problem& problem, const Tile& tile) {
    if constexpr (Problem::HANDS_OVER && WARPS > 0)
      if (is_open && uniform(tile.segment.group) >= problem.handover.groups) pay(problem);
  }
};

template <class Problem>
DEVICE bool takes_over(const Problem& problem) {
  if constexpr (Problem::TAKES_OVER) return problem.handover.groups > 0;
  else return false;
}

// A warp that reads the input, or finds where the output goes, calls this ahead of each tile.
template <class Problem>
DEVICE void await_input(const Problem& problem, const Tile& tile, u32 turn) {
  if constexpr (Problem::TAKES_OVER) {
    if (tile.segment.group < problem.handover.groups) {
      if (turn > 0) return;
      if (is_complete(problem.handover)) {
        asm volatile("fence.proxy.async.global;" ::: "memory");
        return;
      }
    }
  }
  await_earlier_kernels();
}

// One warp of each block calls this after its last tile, so that the second product never ends before the first.
template <class Problem>
DEVICE void end_handover(const Problem& problem) {
  if constexpr (Problem::TAKES_OVER) {
    await_earlier_kernels();
    if (blockIdx.x == 0 && takes_over(problem)) *problem.handover.counter = 0;
  }
}
