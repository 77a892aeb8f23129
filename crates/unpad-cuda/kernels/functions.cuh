// Each `Function` of a program, by its name.
//
// Comparisons stand where fmaxf would do, so that NaN passes through. The compiler may not merge a multiplication into
// an addition, so a value has the same bits wherever it is computed.

#define OF_ONE(name, value) DEVICE f32 name(f32 a) { return value; }
#define OF_TWO(name, value) DEVICE f32 name(f32 a, f32 b) { return value; }

OF_ONE(Neg, -a)
OF_ONE(Abs, fabsf(a))
OF_ONE(Sign, f32(a > 0.0f) - f32(a < 0.0f))
OF_ONE(Floor, floorf(a))
OF_ONE(Round, rintf(a))
OF_ONE(Sqrt, sqrtf(a))
OF_ONE(Exp, expf(a))
OF_ONE(Expm1, expm1f(a))
OF_ONE(Log, logf(a))
OF_ONE(Log1p, log1pf(a))
OF_ONE(Sin, sinf(a))
OF_ONE(Cos, cosf(a))
OF_ONE(Erf, erff(a))
OF_ONE(Sigmoid, __fdividef(1.0f, 1.0f + __expf(-a)))
OF_ONE(Tanh, tanhf(a))
OF_ONE(Relu, a < 0.0f ? 0.0f : a)
OF_ONE(Softplus, Relu(a) + log1pf(expf(-fabsf(a))))

OF_TWO(Add, __fadd_rn(a, b))
OF_TWO(Sub, __fadd_rn(a, -b))
OF_TWO(Mul, __fmul_rn(a, b))
OF_TWO(Div, a / b)
OF_TWO(Pow, powf(a, b))
OF_TWO(Max, a >= b || a != a ? a : b)
OF_TWO(Min, a <= b || a != a ? a : b)
OF_TWO(AtLeast, Max(a, b))
OF_TWO(AtMost, Min(a, b))
OF_TWO(Less, f32(a < b))
OF_TWO(LessEqual, f32(a <= b))
OF_TWO(Equal, f32(a == b))

DEVICE f32 MulAdd(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f32 Select(f32 a, f32 b, f32 c) { return a == 0.0f ? c : b; }
