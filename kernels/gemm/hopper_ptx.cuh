// Hopper's barriers, TMA and `wgmma`, one small function each.

// A wait that lasts this long is a deadlock, and traps.
#define LONGEST_WAIT_NS "2000000000"

// True in one lane of a warp. Under any other test, ptxas wraps each bulk copy in a loop over the lanes.
DEVICE bool elected() {
  u32 one;
  asm volatile("{\n .reg .pred one;\n elect.sync _|one, 0xffffffff;\n selp.u32 %0, 1, 0, one;\n}" : "=r"(one));
  return one;
}

DEVICE void barrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals));
}

DEVICE void barrier_wait(u64& barrier, u32 parity) {
  asm volatile(
      "{\n .reg .pred done;\n .reg .u64 start, waited;\n"
      " mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n @done bra DONE;\n"
      " mov.u64 start, %%globaltimer;\n"
      "AGAIN:\n mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n @done bra DONE;\n"
      " mov.u64 waited, %%globaltimer;\n sub.s64 waited, waited, start;\n"
      " setp.lt.s64 done, waited, " LONGEST_WAIT_NS ";\n @done bra AGAIN;\n trap;\n"
      "DONE:\n}" ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

// Whether that wait would end at once.
DEVICE bool barrier_test(u64& barrier, u32 parity) {
  u32 done;
  asm volatile("{\n .reg .pred done;\n mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n selp.u32 %0, 1, 0, done;\n}"
               : "=r"(done) : "r"(shared_address(&barrier)), "r"(parity) : "memory");
  return done;
}

// Where something in this block's shared memory lies in that of another block of the cluster.
DEVICE u32 address_in(int rank, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

DEVICE void barrier_arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void barrier_arrive_for(int threads, u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(threads) : "memory");
}

DEVICE void barrier_arrive_in(int rank, u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier)) : "memory");
}

// The same at an address in the cluster.
DEVICE void barrier_arrive_if(bool wanted, u32 barrier) {
  asm volatile("{\n .reg .pred wanted;\n setp.ne.u32 wanted, %1, 0;\n @wanted mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(barrier), "r"((u32)wanted) : "memory");
}

DEVICE void barrier_expect(u64& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// The same with no arrival.
DEVICE void barrier_expect_more(u64& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Arrives once this thread's `cp.async` copies have landed.
DEVICE void barrier_arrive_after_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// The same for a thread that the barrier does not count.
DEVICE void barrier_hold_for_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Lets the tensor cores and the copy engine see what was written to shared memory in other ways.
DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// It orders no memory: a releasing arrival would cost a fence over the whole GPU.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory"); }

// Stores four floats in another block, and counts their bytes on a barrier there.
DEVICE void send(u32 to, const float* values, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier) : "memory");
}

// Copies a box of a stack of matrices; with BOTH, to the same place in both blocks of a pair. What is read `once` leaves
// L2 before anything else. Other copies name no policy, as even the normal one slows them.
template <bool BOTH>
DEVICE void tma_load(u8* to, const TensorMap* map, int k, int row, int matrix, u64& barrier, bool once = false) {
#define TMA_LOAD(SETUP, KIND, EXTRA)                                                                                         \
  asm volatile("{\n" SETUP "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" KIND                \
               " [%0], [%1, {%2, %3, %4}], [%5]" EXTRA ";\n}" ::"r"(shared_address(to)), "l"(map), "r"(k), "r"(row), "r"(matrix), \
               "r"(shared_address(&barrier)), "h"((u16)3) : "memory")
#define EVICT_FIRST ".reg .b64 policy;\n createpolicy.fractional.L2::evict_first.b64 policy;\n"
  if (BOTH && once) TMA_LOAD(EVICT_FIRST, ".multicast::cluster.L2::cache_hint", ", %6, policy");
  else if (BOTH) TMA_LOAD("", ".multicast::cluster", ", %6");
  else if (once) TMA_LOAD(EVICT_FIRST, ".L2::cache_hint", ", policy");
  else TMA_LOAD("", "", "");
}

// The same for contiguous bytes.
DEVICE void bulk_load(u8* to, const u8* from, int bytes, u64& barrier, bool once) {
#define BULK_LOAD(SETUP, KIND, EXTRA)                                                                                           \
  asm volatile("{\n" SETUP "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" KIND " [%0], [%1], %2, [%3]" EXTRA \
               ";\n}" ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory")
  if (once) BULK_LOAD(EVICT_FIRST, ".L2::cache_hint", ", policy");
  else BULK_LOAD("", "", "");
}

DEVICE void tma_store(const TensorMap* map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, 0}], [%3];" ::"l"(map), "r"(column), "r"(row), "r"(from) : "memory");
}

DEVICE void bulk_store(u8* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

// Waits until this thread's bulk stores have left shared memory.
DEVICE void await_stores_read() { asm volatile("cp.async.bulk.commit_group;\n cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Brings a box into L2. If a running kernel then writes there, later copies still see what it wrote.
DEVICE void tma_prefetch(const TensorMap* map, int k, int row, int matrix) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(k), "r"(row), "r"(matrix));
}

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Rows of 128 swizzled bytes, in groups of 8 that lie 1024 bytes apart. Only the low half changes, and it counts 16 bytes.
DEVICE u32 descriptor_of(const u8* rows) { return (shared_address(rows) & 0x3ffff) >> 4 | 1 << 16; }
DEVICE u64 whole_descriptor(u32 low) {
  u64 whole;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(whole) : "r"(low));
  return whole;
}

// sums = or += 64 P rows times WIDTH Q rows, over 32 bytes of K. P is a descriptor or, PACKED, a fragment in registers.
// The host spells out each width's instruction and operands.
template <int WIDTH, int SIZE, class P>
DEVICE void wgmma(float (&sums)[SIZE], const P& p, u32 q_low, u32 add) {
  u64 q = whole_descriptor(q_low);
#if UNPACKS
  u32 own[4] = {p[0], p[1], p[2], p[3]};
#define P_OPERANDS "+r"(own[0]), "+r"(own[1]), "+r"(own[2]), "+r"(own[3])
#else
  u64 own = whole_descriptor(p);
#define P_OPERANDS "+l"(own)
#endif
#define WGMMA(ITS_WIDTH, TEXT, ...) \
  if constexpr (WIDTH == ITS_WIDTH) \
    asm volatile("{\n .reg .pred add;\n setp.ne.u32 add, %1, 0;\n " TEXT ";\n}" : "+l"(q), "+r"(add), P_OPERANDS, __VA_ARGS__);
  FOR_EACH_WGMMA(WGMMA)
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across a product in flight.
template <int COUNT, int SIZE>
DEVICE void pin(float (&sums)[SIZE]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Keeps it from computing a fragment after the fence that the product needs.
DEVICE void pin(u32 (&fragment)[4]) {
  UNROLL for (u32& pair : fragment) asm volatile("" : "+r"(pair)::"memory");
}
