// The elementwise formulas, written once for every device. A back end includes this inside a
// namespace in which it has defined
//
//   LOCKSTEP_MATH      the functions' qualifiers
//   Real, Word         one or more floats, and as many uint32_t, with the usual operators
//   Splat, SplatWord   a constant as a Real, as a Word
//   Abs, Exp, Sqrt, Tanh, IfThenElse, ShiftRight<N>    which pass NaN on
//   Quotient           a division by at least 1, whose last bits may be off
//
// and after it has included ops/optimizers.h.

LOCKSTEP_MATH Real Relu(Real x) { return IfThenElse(x < Splat(0), Splat(0), x); }
LOCKSTEP_MATH Real ReluGrad(Real dy, Real y) { return IfThenElse(y <= Splat(0), Splat(0), dy); }

LOCKSTEP_MATH Real TanhGrad(Real dy, Real y) { return dy * (Splat(1) - y * y); }

LOCKSTEP_MATH Real Sigmoid(Real x) {
  const Real small = Exp(Splat(0) - Abs(x));  // Cannot overflow.
  return Quotient(IfThenElse(x < Splat(0), small, Splat(1)), Splat(1) + small);
}
LOCKSTEP_MATH Real SigmoidGrad(Real dy, Real y) { return dy * y * (Splat(1) - y); }

LOCKSTEP_MATH Real Silu(Real x) { return x * Sigmoid(x); }
LOCKSTEP_MATH Real SiluGrad(Real dy, Real x) {
  const Real s = Sigmoid(x);
  return dy * s * (Splat(1) + x * (Splat(1) - s));
}

LOCKSTEP_MATH Real NormalDensity(Real x) {
  return Splat(0.3989422804F) * Exp(Splat(-0.5F) * x * x);
}

// Abramowitz and Stegun, formula 26.2.17. The error is below 7.5e-8.
LOCKSTEP_MATH Real NormalCdf(Real x) {
  const Real t = Quotient(Splat(1), Splat(1) + Splat(0.2316419F) * Abs(x));
  Real series = Splat(1.330274429F);
  series = series * t + Splat(-1.821255978F);
  series = series * t + Splat(1.781477937F);
  series = series * t + Splat(-0.356563782F);
  series = series * t + Splat(0.319381530F);
  const Real tail = NormalDensity(x) * series * t;
  return IfThenElse(x < Splat(0), tail, Splat(1) - tail);
}

LOCKSTEP_MATH Real Gelu(Real x) { return x * NormalCdf(x); }
LOCKSTEP_MATH Real GeluGrad(Real dy, Real x) { return dy * (NormalCdf(x) + x * NormalDensity(x)); }

// (1 + tanh u) / 2 is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
LOCKSTEP_MATH Real GeluTanhGate(Real x) {
  return Sigmoid(Splat(1.5957691216F) * x * (Splat(1) + Splat(0.044715F) * x * x));
}
LOCKSTEP_MATH Real GeluTanh(Real x) { return x * GeluTanhGate(x); }
LOCKSTEP_MATH Real GeluTanhGrad(Real dy, Real x) {
  const Real gate = GeluTanhGate(x);
  const Real slope = Splat(1.5957691216F) * (Splat(1) + Splat(3 * 0.044715F) * x * x);
  return dy * (gate + x * gate * (Splat(1) - gate) * slope);
}

// MurmurHash3's 32-bit finalizer.
LOCKSTEP_MATH Word MixWord(Word x) {
  x = (x ^ ShiftRight<16>(x)) * SplatWord(0x85ebca6b);
  x = (x ^ ShiftRight<13>(x)) * SplatWord(0xc2b2ae35);
  return x ^ ShiftRight<16>(x);
}

// Random bits for element `index` of the sample that has `key`.
LOCKSTEP_MATH Word RandomWord(uint64_t key, Word index) {
  return MixWord(MixWord(index + SplatWord(static_cast<uint32_t>(key))) ^
                 SplatWord(static_cast<uint32_t>(key >> 32)));
}

LOCKSTEP_MATH Real DescentGradient(const Descent& c, Real summed_gradient, Real weight) {
  return summed_gradient * Splat(c.gradient_scale) + weight * Splat(c.coupled_decay);
}

LOCKSTEP_MATH Real SgdMomentum(const SgdCoefficients& c, Real gradient, Real& velocity) {
  velocity = velocity * Splat(c.momentum) + gradient * Splat(c.gradient_share);
  return c.nesterov ? gradient + velocity * Splat(c.momentum) : velocity;
}

LOCKSTEP_MATH void AdamMoments(const AdamCoefficients& c, Real gradient, Real& mean, Real& square) {
  mean = mean + (gradient - mean) * Splat(c.mean_rate);
  square = square * Splat(c.square_keep) + gradient * gradient * Splat(c.square_rate);
}

LOCKSTEP_MATH Real AdamWeight(const AdamCoefficients& c, Real weight, Real mean, Real square) {
  return weight * Splat(c.weight_keep) -
         Splat(c.step_size) * mean / (Sqrt(square) * Splat(c.root_correction) + Splat(c.eps));
}
