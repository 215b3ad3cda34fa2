// The Hopper instructions that the products use. Shared memory is addressed by offset.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "common.cuh"

namespace draftline::hopper {

constexpr int kMaxSharedBytes = 227 * 1024;

inline int processor_count() {
  int device, processors;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  return processors;
}

struct Grid {
  int blocks, threads, shared_bytes;
  int cluster = 0;  // Blocks that can reach each other's shared memory; 0 for no such groups.
};

// The kernel may start while the one before still runs, and must call `wait_for_previous_kernel`.
template <typename Kernel, typename... Arguments>
void launch_early(Kernel kernel, Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                       cudaSharedmemCarveoutMaxShared);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads),    size_t(grid.shared_bytes), stream,
                                  attributes,        grid.cluster ? 2u : 1u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// After loads from a stage that the copy engine will refill. An arrival alone can overtake them, as it does
// when another kernel's loads crowd the processor, and they then return the next lap's bytes.
__device__ inline void finish_shared_loads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// At the same barrier of a block of this cluster.
__device__ inline void barrier_arrive_in_block(uint32_t barrier, uint32_t block) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }"
      :
      : "r"(barrier), "r"(block)
      : "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  uint32_t passed;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!passed);
}

// Gives up after so many cycles.
__device__ inline void barrier_wait_at_most(uint32_t barrier, int parity, uint32_t cycles) {
  const uint32_t start = clock();
  uint32_t passed;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!passed && uint32_t(clock()) - start < cycles);
  __syncwarp();
}

// Makes new barriers known to the copy engine and to the cluster.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// True in one lane. A whole warp that runs a loop keeps its addresses in the registers that copies take.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
__device__ inline int own_warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void copy_vector(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// The same, or zeros.
__device__ inline void copy_vector_if(bool is_inside, uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(is_inside ? 16 : 0)
               : "memory");
}

// The thread arrives once its vectors have come.
__device__ inline void barrier_arrive_after_vectors(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Until the thread's vectors are where the tensor cores can read them.
__device__ inline void wait_for_vectors() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
}

// The box of a three-dimensional map whose corner is (0, row, step). `is_for_pair` sends it to that place and
// that barrier in both blocks of a cluster of two. What `is_read_once` leaves L2 first, so that code and
// activations stay. Other copies carry no hint: even a neutral one slows the lines that many blocks read.
__device__ inline void copy_box(uint32_t destination, const CUtensorMap& map, int row, int step,
                                uint32_t barrier, bool is_read_once = false, bool is_for_pair = false) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  // clang-format off
#define DRAFTLINE_COPY(modifiers, operands)                                                          \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"    \
               modifiers " [%0], [%1, {%2, %3, %4}], [%5]" operands ";"                              \
               :                                                                                     \
               : "r"(destination), "l"(&map), "r"(0), "r"(row), "r"(step), "r"(barrier),             \
                 "h"(uint16_t{0b11}), "l"(policy)                                                    \
               : "memory")
  // clang-format on
  if (is_for_pair && is_read_once) {
    DRAFTLINE_COPY(".multicast::cluster.L2::cache_hint", ", %6, %7");
  } else if (is_for_pair) {
    DRAFTLINE_COPY(".multicast::cluster", ", %6");
  } else if (is_read_once) {
    DRAFTLINE_COPY(".L2::cache_hint", ", %7");
  } else {
    DRAFTLINE_COPY("", "");
  }
#undef DRAFTLINE_COPY
}

}  // namespace draftline::hopper
