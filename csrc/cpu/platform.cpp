#include "platform.h"

#ifdef _WIN32
#define NOMINMAX
#include <malloc.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#if RNN_HAS_AMX
#include <sys/syscall.h>
#endif

namespace cudnnrnn::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kPlainMode = _MM_MASK_MASK, kFlushBit = _MM_FLUSH_ZERO_ON;
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kPlainMode = 0, kFlushBit = uint64_t{1} << 24;  // FPCR.FZ
uint64_t read_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kPlainMode = 0, kFlushBit = 0;
uint64_t read_mode() { return 0; }
void write_mode(uint64_t) {}
#endif

bool has_lost_threads = false;

#ifndef _WIN32
// A forked child inherits GNU OpenMP's record of threads that it does not have, and any parallel
// operation, ours or torch's, would wait for them for ever. So they are ended before the fork, and
// each process starts new ones when it needs them. Other OpenMP runtimes see to this themselves.
using Pause = int (*)(int kind);

Pause find_pause() {
  void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library ? reinterpret_cast<Pause>(dlsym(library, "omp_pause_resource_all")) : nullptr;
}

const Pause kPause = find_pause();
thread_local bool threads_ended = false;

[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] {
      constexpr int kSoftPause = 1;
      threads_ended = kPause && !has_lost_threads && kPause(kSoftPause) == 0;
    },
    nullptr, [] { has_lost_threads = !threads_ended; });
#endif

int64_t available_cores() {
#ifdef __linux__
  // With OMP_PROC_BIND the calling thread is pinned to one core, which says nothing of the rest.
  cpu_set_t cores;
  const bool pinned = std::getenv("OMP_PROC_BIND") || std::getenv("OMP_PLACES") ||
                      std::getenv("GOMP_CPU_AFFINITY") || std::getenv("KMP_AFFINITY");
  if (!pinned && sched_getaffinity(getpid(), sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#elif defined(_WIN32)
  // The masks cover one group of 64 cores, so they count only when the process was confined.
  DWORD_PTR own = 0, all = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own && own != all) {
    return std::popcount(own);
  }
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

int64_t reported_cache_bytes() {
#if defined(_WIN32)
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(
      bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return 0;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 2) return part.Cache.Size;
  }
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return 0;
}

}  // namespace

int64_t usable_threads(int64_t threads) {
  static const int64_t cores = available_cores();
  return has_lost_threads ? 1 : std::min(threads, cores);
}

int64_t private_cache_bytes() {
  static const int64_t reported = reported_cache_bytes();
  return reported > 0 ? reported : 1 << 20;
}

// Not by __builtin_cpu_supports, whose tables not every toolchain's runtime has.
Features processor_features() {
  Features features;
#if defined(__x86_64__)
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx, saved_registers;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
      !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) {
    return features;
  }
  asm volatile("xgetbv" : "=a"(saved_registers), "=d"(edx) : "c"(0));
  features.avx2 = has_all(saved_registers, 0x06) && has_all(ebx, bit_AVX2);
  features.avx512 =
      features.avx2 && has_all(saved_registers, 0xE0) && has_all(ebx, bit_AVX512F | bit_AVX512DQ);
  features.vnni = features.avx512 && has_all(ecx, bit_AVX512VNNI);
  // Only AMD's processors have been timed with it. Intel's make no more products than in float32.
  constexpr unsigned kBFloat16 = 1u << 5;
  features.quick_bfloat16_pairs =
      features.avx512 && has_all(ebx, bit_AVX512BW) &&
      __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has_all(eax, kBFloat16) &&
      __get_cpuid(0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx;
#elif defined(__ARM_FEATURE_DOTPROD)
  features.dot_product = true;
#elif defined(HWCAP_ASIMDDP)
  features.dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return features;
}

bool can_use_tiles() {
#if RNN_HAS_AMX
  static const bool usable = [] {
    constexpr unsigned kBFloat16AndTiles = 1u << 22 | 1u << 24;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & kBFloat16AndTiles) == kBFloat16AndTiles &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return usable;
#else
  return false;
#endif
}

#ifdef _WIN32
void* allocate_aligned(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
void free_aligned(void* data) { _aligned_free(data); }
void around_fork(void (*)(), void (*)()) {}
void in_forked_child(void (*)()) {}
#else
void* allocate_aligned(size_t bytes, size_t alignment) {
  void* data = nullptr;
  return posix_memalign(&data, alignment, bytes) == 0 ? data : nullptr;
}
void free_aligned(void* data) { std::free(data); }
void around_fork(void (*before)(), void (*after)()) { pthread_atfork(before, after, after); }
void in_forked_child(void (*action)()) { pthread_atfork(nullptr, nullptr, action); }
#endif

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// glibc returns freed memory to the system once it exceeds twice the largest block yet freed, so
// a few equal gradients would be faulted in anew at every step. Freeing one block of their total
// size, untouched, raises that mark, which stops at 32 MiB.
void expect_results([[maybe_unused]] size_t bytes) {
#ifdef __GLIBC__
  static std::atomic<size_t> largest{128 << 10};
  bytes = std::min<size_t>(bytes, 31 << 20);
  if (bytes <= largest.load(std::memory_order_relaxed)) return;
  largest.store(bytes, std::memory_order_relaxed);
  void* volatile block = std::malloc(bytes);
  std::free(block);
#endif
}

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

void doze() {
#ifdef _WIN32
  // Its shortest sleep lasts up to 16 ms. That puts the partner to sleep too, and so on at each
  // step.
  SwitchToThread();
#else
  std::this_thread::sleep_for(std::chrono::microseconds(50));
#endif
}

FloatMode::FloatMode(Subnormals subnormals) : saved_(read_mode()) {
  write_mode(kPlainMode | (subnormals == Subnormals::kFlushed ? kFlushBit : 0));
}
FloatMode::~FloatMode() { write_mode(saved_); }

}  // namespace cudnnrnn::cpu
