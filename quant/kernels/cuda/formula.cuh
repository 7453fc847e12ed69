// The operations that a formula is made of. Their twins are in formula.py.
//
// Each takes Runs, or floats for what is the same along a row, and gives a Run if it was given one.
#pragma once
#include "elements.cuh"

INLINE float value_at(const Run& run, int i) { return run[i]; }
INLINE float value_at(float value, int) { return value; }

INLINE Run whole_run(const Run& run) { return run; }
INLINE Run whole_run(float value) { return {value, value, value, value, value, value, value, value}; }

INLINE float sum_of(const Run& r) { return ((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7])); }

template <class Function, class... Arguments>
INLINE auto for_each_value(Function function, const Arguments&... arguments) {
    if constexpr (((sizeof(Arguments) == sizeof(float)) && ...)) {
        return function(arguments...);
    } else {
        Run run;
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = function(value_at(arguments, i)...);
        return run;
    }
}

INLINE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The hardware's tanh is coarser than an fp16.
INLINE float logistic(float x) { return reciprocal(1.0f + power_of_two(x * -LOG2_E)); }

// x * logistic(2 * slope). Eight bits cannot tell the hardware's tanh from the logistic, which takes its
// scarcest unit twice.
INLINE float times_logistic(float x, float slope) {
    if constexpr (!KEEPS_EIGHT_BITS) return x * reciprocal(1.0f + power_of_two(slope * (-2 * LOG2_E)));
    asm("tanh.approx.f32 %0, %0;" : "+f"(slope));
    return fmaf(0.5f * x, slope, 0.5f * x);
}

// With the error function of Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7 and has no branch.
INLINE float exact_gelu(float x) {
    const float t = reciprocal(fmaf(fabsf(x), 0.3275911f * 0.70710678f, 1.0f));
    float series = fmaf(t, 0.5f * 1.061405429f, 0.5f * -1.453152027f);
    series = fmaf(fmaf(series, t, 0.5f * 1.421413741f), t, 0.5f * -0.284496736f);
    const float tail = fmaf(series, t, 0.5f * 0.254829592f) * t * power_of_two(x * x * (-0.5f * LOG2_E));
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

template <class T>
INLINE float rounded_to(float x) {
    return T::unpack(T::pack(whole_run(x)))[0];
}

#define OPERATION(name, parameters, expression)                                          \
    template <class... Arguments>                                                        \
    INLINE auto name##_of(const Arguments&... arguments) {                               \
        return for_each_value([] parameters -> float { return expression; }, arguments...); \
    }

OPERATION(add, (float a, float b), a + b)
OPERATION(sub, (float a, float b), a - b)
OPERATION(mul, (float a, float b), a * b)
OPERATION(div, (float a, float b), a / b)
OPERATION(fma, (float a, float b, float c), fmaf(a, b, c))
// A NaN on either side stays, as in torch.
OPERATION(max, (float a, float b), a > b || a != a ? a : b)
OPERATION(min, (float a, float b), a < b || a != a ? a : b)
OPERATION(neg, (float x), -x)
OPERATION(abs, (float x), fabsf(x))
OPERATION(exp, (float x), expf(x))
OPERATION(sqrt, (float x), sqrtf(x))
OPERATION(rsqrt, (float x), rsqrtf(x))
OPERATION(sin, (float x), sinf(x))
OPERATION(cos, (float x), cosf(x))
OPERATION(tanh, (float x), tanhf(x))
OPERATION(sigmoid, (float x), logistic(x))
OPERATION(silu, (float x), times_logistic(x, 0.5f * x))
OPERATION(gelu, (float x), exact_gelu(x))
OPERATION(gelu_tanh, (float x), times_logistic(x, x * fmaf(x * x, 0.044715f * 0.7978845608f, 0.7978845608f)))
OPERATION(finite, (float x, float nan, float high, float low, float limit),
          x != x ? nan : x >= limit ? high : x <= -limit ? low : x)
OPERATION(to_bf16, (float x), rounded_to<Bf16>(x))
OPERATION(to_f16, (float x), rounded_to<F16>(x))
