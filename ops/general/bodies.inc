// What each body of bodies.h computes for one item of its walk. A back end includes this after
// ops/elementwise_math.inc, in a namespace in which it has also defined
//
//   Run, kRealsInRun      the numbers of a run, as so many Reals that are indexed with []
//   Filled                a Run of one number
//   LoadRun, StoreRun     which take an address, a stride and the number of lanes
//   Across                the Reduction of a Real's numbers
//   And, Or, IsNaN        on the results of comparisons
//   FullExp, Expm1, Log, Log1p, Sin, Cos, Atan2, Pow, Fmod, Floor, Ceil, Round, Trunc
//                         as in <cmath> for every argument; Round takes a tie to even

#include "ops/general/formulas.inc"

LOCKSTEP_MATH Run Read(const general::Lanes& lanes, int channel, ConstFloatPtr x) {
  return LoadRun(x + lanes.at[channel], lanes.strides[channel], lanes.count, /*padding=*/0);
}
LOCKSTEP_MATH void Write(const general::Lanes& lanes, const Run& values, FloatPtr y) {
  StoreRun(values, y + lanes.at[general::kOutput], lanes.strides[general::kOutput], lanes.count);
}

template <int kOperands>
LOCKSTEP_MATH Run OperandOf(const general::MapBody<kOperands>& body, const general::Lanes& lanes,
                            int k) {
  return body.operands[k] ? Read(lanes, k, body.operands[k]) : Filled(body.numbers[k]);
}

template <int kOperands>
LOCKSTEP_MATH void Compute(const general::MapBody<kOperands>& body, const general::Lanes& lanes) {
  // A loop would keep the operands out of the registers.
  std::array<Run, kOperands> in;
  in[0] = OperandOf(body, lanes, 0);
  if constexpr (kOperands > 1) in[1] = OperandOf(body, lanes, 1);
  if constexpr (kOperands > 2) in[2] = OperandOf(body, lanes, 2);
  if constexpr (kOperands > 3) in[3] = OperandOf(body, lanes, 3);
  Write(lanes, Evaluate<kOperands>(body.function, in), body.y);
}

LOCKSTEP_MATH void Compute(const general::CopyBody& body, const general::Lanes& lanes) {
  Run values = body.x ? Read(lanes, 0, body.x) : Filled(0);
  if (body.addend) {
    const Run addends = Read(lanes, general::kOutput, body.addend);
    for (int i = 0; i < kRealsInRun; ++i) values[i] = values[i] + addends[i];
  }
  Write(lanes, values, body.y);
}

template <general::Reduction kReduction>
LOCKSTEP_MATH Real Combine(Real a, Real b) {
  if constexpr (kReduction == general::Reduction::kSum) return a + b;
  return kReduction == general::Reduction::kMax ? Maximum(a, b) : Minimum(a, b);
}

template <general::Reduction kReduction>
LOCKSTEP_MATH void ReducePart(const general::ReduceBody& body, const general::Lanes& lanes) {
  constexpr float kNeutral = kReduction == general::Reduction::kSum   ? 0
                             : kReduction == general::Reduction::kMax ? -INFINITY
                                                                      : INFINITY;
  const int64_t first = lanes.at[general::ReduceBody::kPart] * body.terms_in_part;
  const int64_t end = std::min(first + body.terms_in_part, body.terms.items);
  const int64_t last_count = body.last_lanes > 0
                                 ? std::min(lanes.count, body.last_lanes - lanes.at[general::kLane])
                                 : lanes.count;
  Run totals = Filled(kNeutral);
  for (general::Cursor term(body.terms, first); term.item() < end; term.Advance()) {
    const int64_t count = term.ends_line() ? last_count : lanes.count;
    if (count <= 0) continue;
    Run values = LoadRun(body.a + (lanes.at[0] + term.at(0)), lanes.strides[0], count, kNeutral);
    if (kReduction == general::Reduction::kSum && body.b) {
      const Run factors = LoadRun(body.b + (lanes.at[1] + term.at(1)), lanes.strides[1], count, 0);
      for (int i = 0; i < kRealsInRun; ++i) values[i] = values[i] * factors[i];
    }
    for (int i = 0; i < kRealsInRun; ++i) totals[i] = Combine<kReduction>(totals[i], values[i]);
  }
  if (body.last_lanes == 0) return Write(lanes, totals, body.y);
  for (int i = 1; i < kRealsInRun; ++i) totals[0] = Combine<kReduction>(totals[0], totals[i]);
  body.y.Set(lanes.at[general::kOutput], Across(kReduction, totals[0]));
}

LOCKSTEP_MATH void Compute(const general::ReduceBody& body, const general::Lanes& lanes) {
  switch (body.reduction) {
    case general::Reduction::kSum:
      return ReducePart<general::Reduction::kSum>(body, lanes);
    case general::Reduction::kMax:
      return ReducePart<general::Reduction::kMax>(body, lanes);
    case general::Reduction::kMin:
      return ReducePart<general::Reduction::kMin>(body, lanes);
  }
}

LOCKSTEP_MATH void Compute(const general::ResampleBody& body, const general::Lanes& lanes) {
  const int64_t row = lanes.at[general::ResampleBody::kRow];
  Run sums = Filled(0);
  for (int64_t k = body.starts[row]; k < body.starts[row + 1]; ++k) {
    const Run values = Read(lanes, 0, body.x + body.entries[k].offset);
    const Real weight = Splat(body.entries[k].weight);
    for (int i = 0; i < kRealsInRun; ++i) sums[i] = sums[i] + values[i] * weight;
  }
  Write(lanes, sums, body.y);
}

// The remaining bodies take their lanes one at a time.

LOCKSTEP_MATH void Compute(const general::CumulativeSumBody& body, const general::Lanes& lanes) {
  for (int64_t lane = 0; lane < lanes.count; ++lane) {
    double sum = 0;
    int64_t at = lanes.Of(general::kOutput, lane) + body.first;
    for (int64_t k = 0; k < body.size; ++k, at += body.stride) {
      sum += body.x.Get(at);
      body.y[at] = static_cast<float>(sum);
    }
  }
}

LOCKSTEP_MATH bool IsIndexBelow(float index, int64_t size) {
  return index >= 0 && index < static_cast<double>(size);
}

LOCKSTEP_MATH void Compute(const general::GatherBody& body, const general::Lanes& lanes) {
  for (int64_t lane = 0; lane < lanes.count; ++lane) {
    const float index = body.indices[lanes.Of(1, lane)];
    body.y.Set(lanes.Of(general::kOutput, lane),
               IsIndexBelow(index, body.size)
                   ? body.x.Get(lanes.Of(0, lane) + static_cast<int64_t>(index) * body.stride)
                   : NAN);
  }
}

LOCKSTEP_MATH void Compute(const general::ScatterBody& body, const general::Lanes& lanes) {
  for (general::Cursor term(body.terms, 0); term.item() < body.terms.items; term.Advance()) {
    for (int64_t lane = 0; lane < lanes.count; ++lane) {
      const float index = body.indices[lanes.Of(1, lane) + term.at(1)];
      if (!IsIndexBelow(index, body.size)) continue;
      body.dx[lanes.Of(general::kOutput, lane) + static_cast<int64_t>(index) * body.stride] +=
          body.dy.Get(lanes.Of(0, lane) + term.at(0));
    }
  }
}

// A normal number is Box and Muller's transform of two uniform ones.
LOCKSTEP_MATH void Compute(const general::DrawBody& body, const general::Lanes& lanes) {
  DrawPosition position = *body.position;
  if (!body.per_sample) position.first_sample = 0;
  const uint64_t key = DropoutKey(position, body.layer, lanes.at[0]);
  for (int64_t lane = 0; lane < lanes.count; ++lane) {
    const uint64_t bits = Derive(key, lanes.Of(1, lane));
    const float uniform = static_cast<float>(bits >> 40) * 0x1p-24F;
    const float angle = static_cast<float>(bits & 0xFFFFFF) * (0x1p-24F * 6.28318531F);
    body.y[lanes.Of(general::kOutput, lane)] =
        body.is_normal ? sqrtf(-2 * logf(1 - uniform)) * cosf(angle) : uniform;
  }
}

LOCKSTEP_MATH void Compute(const general::ToIndicesBody& body, const general::Lanes& lanes) {
  for (int64_t lane = 0; lane < lanes.count; ++lane) {
    const int64_t at = lanes.Of(general::kOutput, lane);
    const float x = body.x[at];
    body.indices[at] = IsIndexBelow(x, body.last) ? static_cast<int32_t>(x) : x > 0 ? body.last : 0;
  }
}

LOCKSTEP_MATH void Compute(const general::FromIndicesBody& body, const general::Lanes& lanes) {
  for (int64_t lane = 0; lane < lanes.count; ++lane) {
    const int64_t at = lanes.Of(general::kOutput, lane);
    body.y[at] = static_cast<float>(body.indices[at]);
  }
}
