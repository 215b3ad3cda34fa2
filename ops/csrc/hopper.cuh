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

// How many of the grid's clusters run at once. Each needs processors of one group, so some may go unused.
template <typename Kernel>
int resident_clusters(Kernel kernel, Grid grid) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), nullptr, &attribute, 1};
  int clusters = 0;
  cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
  return clusters;
}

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

// Orders ordinary memory accesses with those of the copy engine.
__device__ inline void fence_copy_engine() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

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
  const auto has_passed = [&] {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed;
  };
  if (has_passed()) return;  // KNOB
  int tries = 0;  // KNOB
  while (!has_passed()) {
    if (++tries == (1 << 22)) asm volatile("st.global.u32 [%0], 0;" ::"l"(8ull));  // KNOB
  }
}

// Makes new barriers known to the copy engine and to the cluster.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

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

// How soon L2 gives up the lines that a copy reads.
enum class Eviction { kNormal, kFirst, kLast };

__device__ inline uint64_t cache_policy(Eviction eviction) {
  uint64_t policy;
  if (int(eviction) == 3) return 0;  // KNOB
  if (eviction == Eviction::kFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else if (eviction == Eviction::kLast) {
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// The box of a three-dimensional map whose corner is (0, row, step).
__device__ inline void copy_box(uint32_t destination, const CUtensorMap& map, int row, int step,
                                uint32_t barrier, uint64_t policy = 0) {
  if (!policy) asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" :: "r"(destination), "l"(&map), "r"(0), "r"(row), "r"(step), "r"(barrier) : "memory"); else  // KNOB
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(0), "r"(row), "r"(step), "r"(barrier), "l"(policy)
      : "memory");
}

// The same, to that place and that barrier in each block of the cluster whose bit is set.
__device__ inline void copy_box_to_blocks(uint16_t blocks, uint32_t destination, const CUtensorMap& map,
                                          int row, int step, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
      :
      : "r"(destination), "l"(&map), "r"(0), "r"(row), "r"(step), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

// Four 8x8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

// total[16, 8] += a[16, 16] @ b[16, 8]
template <typename T>
__device__ void multiply_add(float (&total)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define DRAFTLINE_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    DRAFTLINE_MMA("f16");
  } else {
    DRAFTLINE_MMA("bf16");
  }
#undef DRAFTLINE_MMA
}

}  // namespace draftline::hopper
