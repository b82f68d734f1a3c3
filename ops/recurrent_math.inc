// The cells of PyTorch's LSTM, GRU and RNN, written once for every device. A back end includes this
// after elementwise_math.inc, in the same namespace, and after it has included
// ops/recurrent_cell.h.
//
// `Lanes` stands for one or more neighbouring units. Its Load(row) and Store(values, row) reach
// those units' elements of a run of `units` numbers.

// Some units of one sample, in arrays whose rows have `runs` runs.
template <typename Lanes>
struct CellUnits {
  template <typename Pointer>
  LOCKSTEP_MATH Real Get(Pointer array, int64_t runs = 1, int64_t run = 0) const {
    return lanes.Load(array + (sample * runs + run) * units);
  }
  template <typename Pointer>
  LOCKSTEP_MATH void Set(Real values, Pointer array, int64_t runs = 1, int64_t run = 0) const {
    lanes.Store(values, array + (sample * runs + run) * units);
  }

  Lanes lanes;
  int64_t sample;
  int64_t units;
};

// Keeps the gates i, f, g and o, and the previous c.
template <typename Units>
LOCKSTEP_MATH Real LstmState(const CellStep::Forward& f, const Units& u) {
  const Real input = Sigmoid(u.Get(f.gates, 4, 0) + u.Get(f.product, 4, 0));
  const Real forget = Sigmoid(u.Get(f.gates, 4, 1) + u.Get(f.product, 4, 1));
  const Real update = Tanh(u.Get(f.gates, 4, 2) + u.Get(f.product, 4, 2));
  const Real output = Sigmoid(u.Get(f.gates, 4, 3) + u.Get(f.product, 4, 3));
  const Real previous = u.Get(f.previous_c);
  u.Set(input, f.kept, 5, 0);
  u.Set(forget, f.kept, 5, 1);
  u.Set(update, f.kept, 5, 2);
  u.Set(output, f.kept, 5, 3);
  u.Set(previous, f.kept, 5, 4);
  const Real c = forget * previous + input * update;
  u.Set(c, f.c);
  return output * Tanh(c);
}

// Keeps the gates r, z and n, the product that r scales, and the previous h.
template <typename Units>
LOCKSTEP_MATH Real GruState(const CellStep::Forward& f, const Units& u) {
  const Real reset = Sigmoid(u.Get(f.gates, 3, 0) + u.Get(f.product, 3, 0));
  const Real hold = Sigmoid(u.Get(f.gates, 3, 1) + u.Get(f.product, 3, 1));
  const Real scaled = u.Get(f.product, 3, 2);
  const Real fresh = Tanh(u.Get(f.gates, 3, 2) + reset * scaled);
  const Real previous = u.Get(f.previous_h);
  u.Set(reset, f.kept, 5, 0);
  u.Set(hold, f.kept, 5, 1);
  u.Set(fresh, f.kept, 5, 2);
  u.Set(scaled, f.kept, 5, 3);
  u.Set(previous, f.kept, 5, 4);
  return fresh + hold * (previous - fresh);
}

// Keeps h.
template <typename Units>
LOCKSTEP_MATH Real RnnState(const CellStep::Forward& f, const Units& u, bool uses_tanh) {
  const Real sum = u.Get(f.gates) + u.Get(f.product);
  const Real h = uses_tanh ? Tanh(sum) : Relu(sum);
  u.Set(h, f.kept);
  return h;
}

template <typename Units>
LOCKSTEP_MATH void StepForward(const CellStep& s, const Units& u) {
  const CellStep::Forward& f = s.forward;
  const Real h = s.cell == Cell::kLstm  ? LstmState(f, u)
                 : s.cell == Cell::kGru ? GruState(f, u)
                                        : RnnState(f, u, s.cell == Cell::kRnnTanh);
  u.Set(u.Get(f.previous_h), f.saved_h);
  u.Set(h, f.h);
  u.Set(h, s.operand);
}

template <typename Units>
LOCKSTEP_MATH void SetGateGradient(const CellStep& s, const Units& u, int64_t gate, Real of_gate,
                                   Real of_product) {
  const int64_t gates = GatesOf(s.cell);
  u.Set(of_gate, s.backward.gates_gradient, gates, gate);
  if (s.cell == Cell::kGru) u.Set(of_product, s.backward.product_gradient, gates, gate);
  u.Set(of_product, s.operand, gates, gate);
}
template <typename Units>
LOCKSTEP_MATH void SetGateGradient(const CellStep& s, const Units& u, int64_t gate, Real of_both) {
  SetGateGradient(s, u, gate, of_both, of_both);
}

template <typename Units>
LOCKSTEP_MATH void LstmGradients(const CellStep& s, const Units& u, Real dh) {
  const CellStep::Backward& b = s.backward;
  const Real input = u.Get(b.kept, 5, 0);
  const Real forget = u.Get(b.kept, 5, 1);
  const Real update = u.Get(b.kept, 5, 2);
  const Real output = u.Get(b.kept, 5, 3);
  const Real previous = u.Get(b.kept, 5, 4);
  const Real squashed = Tanh(forget * previous + input * update);
  const Real dc = u.Get(b.dc) + TanhGrad(dh * output, squashed);
  SetGateGradient(s, u, 0, SigmoidGrad(dc * update, input));
  SetGateGradient(s, u, 1, SigmoidGrad(dc * previous, forget));
  SetGateGradient(s, u, 2, TanhGrad(dc * input, update));
  SetGateGradient(s, u, 3, SigmoidGrad(dh * squashed, output));
  u.Set(dc * forget, b.dc);
}

template <typename Units>
LOCKSTEP_MATH void GruGradients(const CellStep& s, const Units& u, Real dh) {
  const CellStep::Backward& b = s.backward;
  const Real reset = u.Get(b.kept, 5, 0);
  const Real hold = u.Get(b.kept, 5, 1);
  const Real fresh = u.Get(b.kept, 5, 2);
  const Real of_fresh = TanhGrad(dh * (Splat(1) - hold), fresh);
  SetGateGradient(s, u, 0, SigmoidGrad(of_fresh * u.Get(b.kept, 5, 3), reset));
  SetGateGradient(s, u, 1, SigmoidGrad(dh * (u.Get(b.kept, 5, 4) - fresh), hold));
  SetGateGradient(s, u, 2, of_fresh, of_fresh * reset);
  u.Set(dh * hold, b.dh);
}

template <typename Units>
LOCKSTEP_MATH void StepBackward(const CellStep& s, const Units& u) {
  const CellStep::Backward& b = s.backward;
  const Real dh = u.Get(b.dy) + u.Get(b.dh);
  if (s.cell == Cell::kGru) return GruGradients(s, u, dh);
  u.Set(Splat(0), b.dh);
  if (s.cell == Cell::kLstm) return LstmGradients(s, u, dh);
  const Real h = u.Get(b.kept);
  SetGateGradient(s, u, 0, s.cell == Cell::kRnnTanh ? TanhGrad(dh, h) : ReluGrad(dh, h));
}

template <typename Lanes>
LOCKSTEP_MATH void StepCell(const CellStep& s, int64_t sample, Lanes lanes) {
  const CellUnits<Lanes> units = {lanes, sample, s.units};
  s.is_backward ? StepBackward(s, units) : StepForward(s, units);
}
