// GGUF's block types. The comment above each is its layout, in bytes. Blocks are aligned only to the largest
// power of two that divides their size.
//
// A block is one or eight parts of 32 values, and `decode` gives the run at value `at` of a part. Keeping
// the two apart lets the compiler unpack a part's scales once for all of its runs.
#pragma once
#include "matrix.cuh"

constexpr u32 PART = 32;

template <class Block>
struct Gguf {
    static INLINE auto read_in_part(const Matrix& m, u32 row, u32 part, u32 at) {
        return Block::decode(m.row(row) + part / Block::PARTS * Block::BYTES, part % Block::PARTS, at);
    }
    static INLINE auto read(const Matrix& m, u32 row, u32 column) {
        return read_in_part(m, row, column / PART, column % PART);
    }
};

template <int VALUE_COUNT, int BYTE_COUNT>
struct GgufBlock {
    static constexpr u32 PARTS = VALUE_COUNT / PART, BYTES = BYTE_COUNT;

    static INLINE float half_at(const u8* block, u32 offset) { return load_one<F16>(block + offset, 0); }

    // The field of BITS bits at `shift` in each of the 8 bytes at START + offset, a multiple of 8.
    template <int START, int BITS>
    static INLINE Words<2> fields(const u8* block, u32 offset, u32 shift) {
        constexpr u32 MASK = ((1u << BITS) - 1) * 0x01010101u;
        const Words<2> bytes = load_bytes<BYTES | START>(block + START + offset);
        return {bytes[0] >> shift & MASK, bytes[1] >> shift & MASK};
    }

    // Of 32 values in 16 bytes, byte j holds value j in its low nibble and value j + 16 in its high one.
    template <int START>
    static INLINE Words<2> split_nibbles(const u8* block, u32 part, u32 at) {
        return fields<START, 4>(block, part * 16 + at % 16, at / 16 * 4);
    }

    // Of 128 values in 32 bytes, byte j holds values j, j + 32, j + 64 and j + 96.
    template <int START>
    static INLINE Words<2> split_pairs(const u8* block, u32 part, u32 at) {
        return fields<START, 2>(block, part / 4 * 32 + at, part % 4 * 2);
    }

    // Of 256 values in 32 bytes, byte j holds one bit each of values j, j + 32, ...
    template <int START>
    static INLINE Words<2> split_bits(const u8* block, u32 part, u32 at) {
        return fields<START, 1>(block, at, part);
    }
};

INLINE Words<2> with_high_bits(Words<2> low, Words<2> high, int shift) {
    return {low[0] | high[0] << shift, low[1] | high[1] << shift};
}

// Eight bits, as a byte each.
INLINE Words<2> bits_to_bytes(u32 bits) {
    return {(bits & 15) * 0x00204081u & 0x01010101u, (bits >> 4) * 0x00204081u & 0x01010101u};
}

// The 16 levels of the IQ4 types, plus 128. A byte permute looks up 8 of them, so two and a select do.
INLINE Run iq4_levels(Words<2> codes) {
    UNROLL for (int i = 0; i < 2; ++i) {
        const u32 selector = __byte_perm(codes[i] | codes[i] >> 4, 0, 0x4420);
        const u32 negative = __byte_perm(0x3F2D1801u, 0x766A5D4Fu, selector & 0x7777);
        const u32 positive = __byte_perm(0xA6998D81u, 0xF1D9C5B5u, selector & 0x7777);
        codes[i] = __byte_perm(negative, positive, 0x3210 | (selector >> 1 & 0x4444));
    }
    return bytes_to_run(codes, 128);
}

// scale 2, codes 32
struct Q8_0 : GgufBlock<32, 34> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        return {I8::unpack(load_bytes<2>(block + 2 + at)), half_at(block, 0)};
    }
};

// scale 2, nibbles 16
struct Q4_0 : GgufBlock<32, 18> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        return {bytes_to_run(split_nibbles<2>(block, part, at), 8), half_at(block, 0)};
    }
};

// scale 2, nibbles 16
struct IQ4_NL : GgufBlock<32, 18> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        return {iq4_levels(split_nibbles<2>(block, part, at)), half_at(block, 0)};
    }
};

// scale 2, offset 2, nibbles 16
struct Q4_1 : GgufBlock<32, 20> {
    static INLINE Shifted decode(const u8* block, u32 part, u32 at) {
        return {{bytes_to_run(split_nibbles<4>(block, part, at), 0), half_at(block, 0)}, half_at(block, 2)};
    }
};

// scale 2, fifth bits 4, nibbles 16
struct Q5_0 : GgufBlock<32, 22> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        const Words<2> fifth = bits_to_bytes(__ldg(block + 2 + at / 8));
        const Run codes = bytes_to_run(with_high_bits(split_nibbles<6>(block, part, at), fifth, 4), 16);
        return {codes, half_at(block, 0)};
    }
};

// scale 2, offset 2, fifth bits 4, nibbles 16
struct Q5_1 : GgufBlock<32, 24> {
    static INLINE Shifted decode(const u8* block, u32 part, u32 at) {
        const Words<2> fifth = bits_to_bytes(__ldg(block + 4 + at / 8));
        const Run codes = bytes_to_run(with_high_bits(split_nibbles<8>(block, part, at), fifth, 4), 0);
        return {{codes, half_at(block, 0)}, half_at(block, 2)};
    }
};

// a 4-bit scale and minimum for each 16 values 16, bit pairs 64, scale 2, scale of the minimums 2
struct Q2_K : GgufBlock<256, 84> {
    static INLINE Shifted decode(const u8* block, u32 part, u32 at) {
        const u32 both = __ldg(block + 2 * part + at / 16);
        const float scale = half_at(block, 80) * (both & 15), minimum = half_at(block, 82) * (both >> 4);
        return {{bytes_to_run(split_pairs<16>(block, part, at), 0), scale}, -minimum};
    }
};

// third bits 32, bit pairs 64, for each 16 values a scale's low nibble 8 and its top pair 4, scale 2
struct Q3_K : GgufBlock<256, 110> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        const u32 group = 2 * part + at / 16;
        const int low = __ldg(block + 96 + group % 8) >> (group / 8 * 4) & 15;
        const int high = __ldg(block + 104 + group % 4) >> (group / 4 * 2) & 3;
        const Words<2> codes =
            with_high_bits(split_pairs<32>(block, part, at), split_bits<0>(block, part, at), 2);
        return {bytes_to_run(codes, 4), half_at(block, 108) * ((low | high << 4) - 32)};
    }
};

// scale 2, scale of the minimums 2, a 6-bit scale and minimum for each part 12, (fifth bits 32), nibbles 128
template <int BITS>
struct KQuant : GgufBlock<256, BITS == 4 ? 144 : 176> {
    using Block = GgufBlock<256, BITS == 4 ? 144 : 176>;

    static INLINE Shifted decode(const u8* block, u32 part, u32 at) {
        // Parts 0 to 3 have the low six bits of a byte of y and z. Parts 4 to 7 have the two bits that
        // this leaves, above a nibble of w.
        const uint4 head = __ldg(reinterpret_cast<const uint4*>(block));
        const u32 shift = part % 4 * 8, y = head.y >> shift, z = head.z >> shift, w = head.w >> shift;
        const u32 scale = part < 4 ? y & 63 : (w & 15) | (y >> 2 & 48);
        const u32 minimum = part < 4 ? z & 63 : (w >> 4 & 15) | (z >> 2 & 48);
        Words<2> codes =
            Block::template fields<Block::BYTES - 128, 4>(block, part / 2 * 32 + at, part % 2 * 4);
        if constexpr (BITS == 5) {
            codes = with_high_bits(codes, Block::template split_bits<16>(block, part, at), 4);
        }
        const Scaled scaled = {bytes_to_run(codes, 0), half_to_float(head.x) * scale};
        return {scaled, -(half_to_float(head.x >> 16) * minimum)};
    }
};
using Q4_K = KQuant<4>;
using Q5_K = KQuant<5>;

// nibbles 128, top pairs 64, an int8 scale for each 16 values 16, scale 2
struct Q6_K : GgufBlock<256, 210> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        const Words<2> low = fields<0, 4>(block, part / 4 * 64 + part % 2 * 32 + at, part / 2 % 2 * 4);
        const float scale = half_at(block, 208) * load_one<I8>(block + 192, 2 * part + at / 16);
        return {bytes_to_run(with_high_bits(low, split_pairs<128>(block, part, at), 4), 32), scale};
    }
};

// scale 2, for each part a scale's top pair 2 and its low nibble 4, nibbles 128
struct IQ4_XS : GgufBlock<256, 136> {
    static INLINE Scaled decode(const u8* block, u32 part, u32 at) {
        const Words<2> head = load_bytes<8>(block);
        const int scale = (head[1] >> 4 * part & 15) | (head[0] >> (16 + 2 * part) & 3) << 4;
        return {iq4_levels(split_nibbles<8>(block, part, at)), half_to_float(head[0]) * (scale - 32)};
    }
};
