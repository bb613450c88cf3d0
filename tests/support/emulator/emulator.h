// What the emulator's runtime offers to a kernel that was compiled for the host.
#pragma once

struct Dimensions {
  unsigned x, y;
};

extern "C" {
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;
extern char shared_memory[];

void emulate_block_barrier(int line);
void emulate_warp_barrier(int line);
unsigned long long emulate_shuffle(unsigned long long bits, unsigned members, int mask, int line);
// A `count` of -1 stands for a tensor. `use` is a Use of the prelude.
void emulate_access(int use, const void* data, long long index, long long count, int size,
                    bool writes);
}
