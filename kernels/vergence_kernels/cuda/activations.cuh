// Each has the name that torch/activation.py gives it.

INLINE float identity(float x) { return x; }
INLINE float times_sigmoid(float x, float of) { return __fdividef(x, 1 + fast_exp2(of * -1.4426950408889634f)); }
INLINE float silu(float x) { return times_sigmoid(x, x); }
INLINE float quick_gelu(float x) { return times_sigmoid(x, 1.702f * x); }
INLINE float gelu_tanh(float x) { return times_sigmoid(x, x * fmaf(x * x, 0.07135481627260025f, 1.5957691216057308f)); }
INLINE float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.7071067811865476f)); }
