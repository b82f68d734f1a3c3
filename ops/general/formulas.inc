// The formulas of general::Function, with PyTorch's results at ties, infinities and NaN. This is a
// part of bodies.inc.

LOCKSTEP_MATH Real Negative(Real x) { return x * Splat(-1); }
LOCKSTEP_MATH Real Maximum(Real a, Real b) { return IfThenElse(Or(b < a, IsNaN(a)), a, b); }
LOCKSTEP_MATH Real Minimum(Real a, Real b) { return IfThenElse(Or(a < b, IsNaN(a)), a, b); }
LOCKSTEP_MATH Real Sign(Real x) {
  return IfThenElse(Splat(0) < x, Splat(1), IfThenElse(x < Splat(0), Splat(-1), Splat(0)));
}
LOCKSTEP_MATH Real Relu6OfShifted(Real x) {
  return IfThenElse(Splat(3) < x, Splat(6), Relu(x + Splat(3)));
}

// Near 0, where the distribution function would lose the result's digits, this is Taylor's series.
LOCKSTEP_MATH Real Erf(Real x) {
  const Real square = x * x;
  Real series = Splat(-0.000854832702F);
  series = series * square + Splat(0.00522397763F);
  series = series * square + Splat(-0.0268661706F);
  series = series * square + Splat(0.112837917F);
  series = series * square + Splat(-0.376126389F);
  series = series * square + Splat(1.12837917F);
  return IfThenElse(square < Splat(0.25F), series * x,
                    Splat(2) * NormalCdf(Splat(1.41421356F) * x) - Splat(1));
}

// The result has the sign of `b`.
LOCKSTEP_MATH Real Remainder(Real a, Real b) {
  const Real rest = Fmod(a, b);
  return IfThenElse(Sign(rest) * b < Splat(0), rest + b, rest);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_FORMULA(name, formula)                                               \
  case general::Function::name:                                                       \
    for (int i = 0; i < kRealsInRun; ++i) {                                           \
      [[maybe_unused]] const Real a = in[0][i], b = in[1 % kOperands][i],             \
                                  c = in[2 % kOperands][i], d = in[3 % kOperands][i]; \
      out[i] = formula;                                                               \
    }                                                                                 \
    break
// NOLINTEND(bugprone-macro-parentheses)

template <int kOperands>
LOCKSTEP_MATH Run Evaluate(general::Function function, const std::array<Run, kOperands>& in) {
  [[maybe_unused]] const Real zero = Splat(0);
  [[maybe_unused]] const Real one = Splat(1);
  Run out = Filled(0);
  if constexpr (kOperands == 1) {
    switch (function) {
      LOCKSTEP_FORMULA(kAbs, Abs(a));
      LOCKSTEP_FORMULA(kSign, Sign(a));
      LOCKSTEP_FORMULA(kExp, FullExp(a));
      LOCKSTEP_FORMULA(kExpm1, Expm1(a));
      LOCKSTEP_FORMULA(kLog, Log(a));
      LOCKSTEP_FORMULA(kLog1p, Log1p(a));
      LOCKSTEP_FORMULA(kSqrt, Sqrt(a));
      LOCKSTEP_FORMULA(kRsqrt, one / Sqrt(a));
      LOCKSTEP_FORMULA(kSquare, a * a);
      LOCKSTEP_FORMULA(kCube, a * a * a);
      LOCKSTEP_FORMULA(kSin, Sin(a));
      LOCKSTEP_FORMULA(kCos, Cos(a));
      LOCKSTEP_FORMULA(kErf, Erf(a));
      LOCKSTEP_FORMULA(kFloor, Floor(a));
      LOCKSTEP_FORMULA(kCeil, Ceil(a));
      LOCKSTEP_FORMULA(kRound, Round(a));
      LOCKSTEP_FORMULA(kTrunc, Trunc(a));
      LOCKSTEP_FORMULA(kSoftplus, IfThenElse(Splat(20) < a, a, Log1p(FullExp(a))));
      LOCKSTEP_FORMULA(kHardswish, a * Relu6OfShifted(a) / Splat(6));
      LOCKSTEP_FORMULA(kHardsigmoid, Relu6OfShifted(a) / Splat(6));
      // No whole number is -0.
      LOCKSTEP_FORMULA(kWhole, IfThenElse(Abs(a) <= Splat(0x1p24F), a + zero, Splat(NAN)));
      LOCKSTEP_FORMULA(kSame, a);
      default:
        break;
    }
  } else if constexpr (kOperands == 2) {
    switch (function) {
      LOCKSTEP_FORMULA(kAdd, a + b);
      LOCKSTEP_FORMULA(kSub, a - b);
      LOCKSTEP_FORMULA(kMul, a * b);
      LOCKSTEP_FORMULA(kDiv, a / b);
      LOCKSTEP_FORMULA(kPow, Pow(a, b));
      LOCKSTEP_FORMULA(kAtan2, Atan2(a, b));
      LOCKSTEP_FORMULA(kRemainder, Remainder(a, b));
      LOCKSTEP_FORMULA(kMinimum, Minimum(a, b));
      LOCKSTEP_FORMULA(kMaximum, Maximum(a, b));
      LOCKSTEP_FORMULA(kLeakyRelu, IfThenElse(zero < a, a, a * b));
      LOCKSTEP_FORMULA(kEq, IfThenElse(a == b, one, zero));
      LOCKSTEP_FORMULA(kNe, IfThenElse(a == b, zero, one));
      LOCKSTEP_FORMULA(kLt, IfThenElse(a < b, one, zero));
      LOCKSTEP_FORMULA(kLe, IfThenElse(a <= b, one, zero));
      // In these three, `b` is the function's result.
      LOCKSTEP_FORMULA(kExpm1Grad, a * (b + one));
      LOCKSTEP_FORMULA(kSqrtGrad, a / (b + b));
      LOCKSTEP_FORMULA(kRsqrtGrad, Splat(-0.5F) * a * (b * b * b));
      // In these, it is its first operand.
      LOCKSTEP_FORMULA(kAbsGrad, a * Sign(b));
      LOCKSTEP_FORMULA(kLog1pGrad, a / (b + one));
      LOCKSTEP_FORMULA(kSquareGrad, a * (b + b));
      LOCKSTEP_FORMULA(kCubeGrad, a * (Splat(3) * b * b));
      LOCKSTEP_FORMULA(kSinGrad, a * Cos(b));
      LOCKSTEP_FORMULA(kCosGrad, a * Negative(Sin(b)));
      LOCKSTEP_FORMULA(kErfGrad, a * Splat(1.12837917F) * FullExp(Negative(b * b)));
      LOCKSTEP_FORMULA(kSoftplusGrad, a * Sigmoid(b));
      LOCKSTEP_FORMULA(kHardswishGrad,
                       IfThenElse(b <= Splat(-3), zero,
                                  IfThenElse(Splat(3) <= b, a, a * (b / Splat(3) + Splat(0.5F)))));
      LOCKSTEP_FORMULA(kHardsigmoidGrad, IfThenElse(Abs(b) < Splat(3), a * Splat(1.0F / 6), zero));
      LOCKSTEP_FORMULA(kSlopeGrad, IfThenElse(zero < b, zero, a * b));
      // `a` is the gradient times the dividend, and `b` the divisor.
      LOCKSTEP_FORMULA(kDivisorGrad, Negative(a / b / b));
      default:
        break;
    }
  } else if constexpr (kOperands == 3) {
    switch (function) {
      LOCKSTEP_FORMULA(kWhere, IfThenElse(a == zero, c, b));
      case general::Function::kHardtanh:
        LOCKSTEP_FORMULA(kClamp, Minimum(Maximum(a, b), c));
        LOCKSTEP_FORMULA(kMulAdd, a * b + c);
        LOCKSTEP_FORMULA(kPlaceIfEqual, IfThenElse(Or(a == b, IsNaN(a)), c, Splat(INFINITY)));
        // In these, `b` and `c` are the function's operands.
        LOCKSTEP_FORMULA(kBaseGrad, IfThenElse(c == zero, zero, a * (c * Pow(b, c - one))));
        LOCKSTEP_FORMULA(kExponentGrad,
                         a * IfThenElse(And(b == zero, zero <= c), zero, Pow(b, c) * Log(b)));
        LOCKSTEP_FORMULA(kModulusGrad, a * Round((Remainder(b, c) - b) / c));
        LOCKSTEP_FORMULA(kAtan2Grad,
                         IfThenElse(b * b + c * c == zero, zero, a * c / (b * b + c * c)));
        LOCKSTEP_FORMULA(kLargerGrad,
                         IfThenElse(b < c, zero, IfThenElse(b == c, a * Splat(0.5F), a)));
        LOCKSTEP_FORMULA(kLeakyReluGrad, IfThenElse(zero < b, a, a * c));
      default:
        break;
    }
  } else {
    // `b` was clamped to lie between `c` and `d`.
    switch (function) {
      LOCKSTEP_FORMULA(kClampGrad, IfThenElse(And(c <= b, b <= d), a, zero));
      LOCKSTEP_FORMULA(kLowerBoundGrad, IfThenElse(And(b < c, c < d), a, zero));
      LOCKSTEP_FORMULA(kUpperBoundGrad, IfThenElse(Or(d < b, d < c), a, zero));
      LOCKSTEP_FORMULA(kHardtanhGrad, IfThenElse(And(c < b, b < d), a, zero));
      default:
        break;
    }
  }
  return out;
}

#undef LOCKSTEP_FORMULA
