// The element types. Each turns a run of f32 into the words that store it, and back, rounding half to even.
#pragma once
#include "common.cuh"

template <int COUNT>
struct Words {
    u32 words[COUNT];

    INLINE u32& operator[](int i) { return words[i]; }
    INLINE u32 operator[](int i) const { return words[i]; }
};

// Adding this to a float below 2^22 leaves its nearest integer in the low bits of the sum.
constexpr float ROUNDER = 12582912.0f;

// Eight unsigned bytes, less `zero`. Each is set into the mantissa of 2^23: the conversion instruction
// runs at a quarter of the rate.
INLINE Run bytes_to_run(Words<2> bytes, int zero) {
    Run run;
    UNROLL for (int i = 0; i < RUN; ++i) {
        run[i] =
            __uint_as_float(__byte_perm(bytes[i / 4], 0x4B000000u, 0x7440 + i % 4)) - (8388608.0f + zero);
    }
    return run;
}

INLINE float half_to_float(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
    return value;
}

struct F32 {
    static constexpr int BYTES = 4;

    static INLINE Run unpack(Words<8> words) {
        Run run;
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = __uint_as_float(words[i]);
        return run;
    }
    static INLINE Words<8> pack(const Run& run) {
        Words<8> words;
        UNROLL for (int i = 0; i < RUN; ++i) words[i] = __float_as_uint(run[i]);
        return words;
    }
};

// Narrower types convert two values at a time, as the hardware does.
template <class T, int SIZE>
struct Paired {
    static constexpr int BYTES = SIZE;

    static INLINE Run unpack(Words<2 * SIZE> words) {
        Run run;
        UNROLL for (int i = 0; i < RUN; i += 2) {
            T::unpack_pair(words[i * SIZE / 4] >> (i * SIZE % 4 * 8), run[i], run[i + 1]);
        }
        return run;
    }
    static INLINE Words<2 * SIZE> pack(const Run& run) {
        Words<2 * SIZE> words = {};
        UNROLL for (int i = 0; i < RUN; i += 2) {
            words[i * SIZE / 4] |= T::pack_pair(run[i], run[i + 1]) << (i * SIZE % 4 * 8);
        }
        return words;
    }
};

struct Bf16 : Paired<Bf16, 2> {
    static INLINE void unpack_pair(u32 pair, float& low, float& high) {
        low = __uint_as_float(pair << 16);
        high = __uint_as_float(pair & 0xFFFF0000u);
    }
    static INLINE u32 pack_pair(float low, float high) {
#if ARCH >= 80
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
#else
        const auto narrow = [](float value) {
            const u32 bits = __float_as_uint(value);
            return value != value ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
        };
        return narrow(low) | narrow(high) << 16;
#endif
    }
};

struct F16 : Paired<F16, 2> {
    static INLINE void unpack_pair(u32 pair, float& low, float& high) {
        low = half_to_float(pair);
        high = half_to_float(pair >> 16);
    }
    static INLINE u32 pack_pair(float low, float high) {
        u32 pair;
#if ARCH >= 80
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
        asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
            "  mov.b32 %0, {low, high}; }"
            : "=r"(pair)
            : "f"(low), "f"(high));
#endif
        return pair;
    }
};

// The nearest code of a small float with no sign, saturating at `limit`: for cards that cannot convert.
template <int MANTISSA_BITS, int BIAS>
INLINE u32 minifloat_code(float magnitude, float limit) {
    constexpr int DROPPED = 23 - MANTISSA_BITS;
    constexpr float SMALLEST_NORMAL = 1.0f / (1 << (BIAS - 1));
    magnitude = fminf(magnitude, limit);
    const u32 bits = __float_as_uint(magnitude);
    const u32 rounded = (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const u32 subnormal =
        __float_as_uint(magnitude * ((1 << MANTISSA_BITS) / SMALLEST_NORMAL) + ROUNDER) & 0xFF;
    return magnitude < SMALLEST_NORMAL ? subnormal : rounded - ((127 - BIAS) << MANTISSA_BITS);
}

template <int MANTISSA_BITS, int BIAS>
INLINE u32 fp8_code(float value, float limit) {
    const u32 sign = __float_as_uint(value) >> 31 << 7;
    return value != value ? 0x7Fu : sign | minifloat_code<MANTISSA_BITS, BIAS>(fabsf(value), limit);
}

struct E4m3 : Paired<E4m3, 1> {
    static constexpr float LIMIT = 448.0f;

    static INLINE void unpack_pair(u32 pair, float& low, float& high) {
#if ARCH >= 89
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<u16>(pair)));
        F16::unpack_pair(halves, low, high);
#else
        // Moved into an fp16, a code reads as 1/256 of its value. Only magnitude 0x7F, the NaN, carries
        // into the exponent's top bit when one is added, and that makes the fp16 a NaN too.
        const u32 codes = __byte_perm(pair, 0, 0x1404);
        const u32 magnitudes = codes >> 1 & 0x3F803F80u;
        const u32 nans = (magnitudes + 0x00800080u) & 0x40004000u;
        F16::unpack_pair((codes & 0x80008000u) | magnitudes | nans, low, high);
        low *= 256.0f;
        high *= 256.0f;
#endif
    }
    static INLINE u32 pack_pair(float low, float high) {
#if ARCH >= 89
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
#else
        return fp8_code<3, 7>(low, LIMIT) | fp8_code<3, 7>(high, LIMIT) << 8;
#endif
    }
};

struct E5m2 : Paired<E5m2, 1> {
    static constexpr float LIMIT = 57344.0f;

    // An e5m2 is the upper byte of an fp16.
    static INLINE void unpack_pair(u32 pair, float& low, float& high) {
        F16::unpack_pair(__byte_perm(pair, 0, 0x1404), low, high);
    }
    static INLINE u32 pack_pair(float low, float high) {
#if ARCH >= 89
        u16 pair;
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
#else
        return fp8_code<2, 15>(low, LIMIT) | fp8_code<2, 15>(high, LIMIT) << 8;
#endif
    }
};

struct I8 {
    static constexpr int BYTES = 1;
    static constexpr float LIMIT = 127.0f;

    static INLINE Run unpack(Words<2> words) {
        return bytes_to_run({words[0] ^ 0x80808080u, words[1] ^ 0x80808080u}, 128);
    }
    // Does not saturate: callers have scaled their values into range.
    static INLINE Words<2> pack(const Run& run) {
        const auto pair = [&](int i) {
            return __byte_perm(__float_as_uint(run[i] + ROUNDER), __float_as_uint(run[i + 1] + ROUNDER),
                               0x0040);
        };
        return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
    }
};

// Eight bytes from an address that is a multiple of ALIGNMENT, in the fewest loads.
template <int ALIGNMENT>
INLINE Words<2> load_bytes(const u8* address) {
    if constexpr (ALIGNMENT % 8 == 0) {
        const uint2 both = __ldg(reinterpret_cast<const uint2*>(address));
        return {both.x, both.y};
    } else if constexpr (ALIGNMENT % 4 == 0) {
        const u32* words = reinterpret_cast<const u32*>(address);
        return {__ldg(words), __ldg(words + 1)};
    } else {
        const u16* halves = reinterpret_cast<const u16*>(address);
        const auto word = [&](int i) {
            return __byte_perm(__ldg(halves + i), __ldg(halves + i + 1), 0x5410);
        };
        return {word(0), word(2)};
    }
}

template <class T>
INLINE float load_one(const void* base, i64 index) {
    Words<2 * T::BYTES> words = {};
    if constexpr (T::BYTES == 1) words[0] = __ldg(static_cast<const u8*>(base) + index);
    if constexpr (T::BYTES == 2) words[0] = __ldg(static_cast<const u16*>(base) + index);
    if constexpr (T::BYTES == 4) words[0] = __ldg(static_cast<const u32*>(base) + index);
    return T::unpack(words)[0];
}

// A run of a 16-bit or 32-bit type, still packed.
template <class T>
INLINE Words<2 * T::BYTES> load_words(const u8* address) {
    Words<2 * T::BYTES> words;
    UNROLL for (int i = 0; i < 2 * T::BYTES; i += 4) {
        const uint4 quad = __ldg(reinterpret_cast<const uint4*>(address + 4 * i));
        words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
    }
    return words;
}

// The run that starts at element `index`. RAGGED is for rows that are not whole runs, and so are not
// aligned either: they go element by element, and read as zero after `remaining`.
template <class T, bool RAGGED = false>
INLINE Run load_run(const void* base, i64 index, int remaining = RUN) {
    const u8* address = static_cast<const u8*>(base) + index * T::BYTES;
    if constexpr (RAGGED) {
        Run run;
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = i < remaining ? load_one<T>(address, i) : 0.0f;
        return run;
    } else if constexpr (T::BYTES == 1) {
        return T::unpack(load_bytes<8>(address));
    } else {
        return T::unpack(load_words<T>(address));
    }
}

template <class T, bool RAGGED = false>
INLINE void store_run(void* base, i64 index, const Run& run, int remaining = RUN) {
    u8* address = static_cast<u8*>(base) + index * T::BYTES;
    const Words<2 * T::BYTES> words = T::pack(run);
    if constexpr (RAGGED) {
        UNROLL for (int i = 0; i < RUN * T::BYTES; ++i) {
            if (i < remaining * T::BYTES) address[i] = words[i / 4] >> (i % 4 * 8);
        }
    } else if constexpr (T::BYTES == 1) {
        *reinterpret_cast<uint2*>(address) = make_uint2(words[0], words[1]);
    } else {
        UNROLL for (int i = 0; i < 2 * T::BYTES; i += 4) {
            *reinterpret_cast<uint4*>(address + 4 * i) =
                make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
        }
    }
}
