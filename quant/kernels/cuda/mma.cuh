// The warp-wide tensor-core product of sm_80: d += a b^T, with a of 16 rows, b of 8, and 32 bytes a row.
#pragma once
#include "common.cuh"

#define DEFINE_MMA(NAME, INSTRUCTION)                                                         \
    struct NAME {                                                                             \
        static INLINE void add(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {           \
            asm volatile("mma.sync.aligned." INSTRUCTION                                      \
                         " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                         : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                     \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
        }                                                                                     \
    };

#ifdef LOW_RANK_TYPE
DEFINE_MMA(LowRankMma, "m16n8k16.row.col.f32." LOW_RANK_TYPE "." LOW_RANK_TYPE ".f32")
#endif
