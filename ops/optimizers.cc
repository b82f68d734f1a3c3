// sgd, adam and adamw are ops of the form that OptimizerDef describes, with PyTorch's formulas.

#include "ops/optimizers.h"

#include "core/model/optimizer.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

using StateOrError = absl::StatusOr<Strings>;

StateOrError SgdState(const Attrs& attrs) {
  const bool has_momentum = attrs.GetFloat("momentum") > 0;
  if (attrs.GetBool("nesterov") && (!has_momentum || attrs.GetFloat("dampening") != 0)) {
    return Invalid("nesterov needs a momentum above 0 and no dampening");
  }
  return has_momentum ? Strings{"momentum_buffer"} : Strings{};
}

StateOrError AdamState(const Attrs& attrs) {
  if (attrs.GetFloats("betas").size() != 2) {
    return Invalid("betas must be two numbers, as in [0.9, 0.999]");
  }
  Strings state = {"exp_avg", "exp_avg_sq"};
  if (attrs.GetBool("amsgrad")) state.emplace_back("max_exp_avg_sq");
  return state;
}

void AddOptimizer(Registry& registry, const std::string& name, double weight_decay,
                  const Params& own, StateOrError (*state_of)(const Attrs&)) {
  const auto infer = [state_of](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY(ExpectRank(in, 0, 1));
    LS_TRY_ASSIGN(const Strings state, state_of(attrs));
    const TensorSpec flat = F32(in[0].shape);
    Specs expected(3 + state.size(), flat);
    expected[2] = {DType::kF64, {3}};
    LS_TRY(ExpectInputs(in, expected));
    return Specs(1 + state.size(), flat);
  };
  Params params = {{"lr", ParamType::kFloat, 1e-3, kNonNegative},
                   {"weight_decay", ParamType::kFloat, weight_decay, kNonNegative}};
  params.insert(params.end(), own.begin(), own.end());
  params.push_back(Flag("maximize", false));
  registry.Add(name, OpDef{infer});
  registry.Add(name + kWithChecksums,
               OpDef{[infer](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
                 LS_TRY_ASSIGN(Specs out, infer(in, attrs));
                 out.push_back({DType::kI32, {2}});
                 return out;
               }});
  registry.Add(name, OptimizerDef{params, name, state_of, name + kWithChecksums});
}

double Sign(const Attrs& attrs) { return attrs.GetBool("maximize") ? -1 : 1; }

}  // namespace

SgdSettings::SgdSettings(const Attrs& attrs)
    : sign(Sign(attrs)),
      weight_decay(attrs.GetFloat("weight_decay")),
      momentum(attrs.GetFloat("momentum")),
      dampening(attrs.GetFloat("dampening")),
      nesterov(attrs.GetBool("nesterov")) {}

AdamSettings::AdamSettings(const Attrs& attrs, Decay decay)
    : sign(Sign(attrs)),
      coupled_decay(decay == Decay::kCoupled ? attrs.GetFloat("weight_decay") : 0),
      decoupled_decay(decay == Decay::kDecoupled ? attrs.GetFloat("weight_decay") : 0),
      beta1(attrs.GetFloats("betas")[0]),
      beta2(attrs.GetFloats("betas")[1]),
      eps(attrs.GetFloat("eps")) {}

void RegisterOptimizers(Registry& registry) {
  using enum ParamType;
  const Params sgd = {{"momentum", kFloat, 0.0, kNonNegative},
                      {"dampening", kFloat, 0.0, kZeroToOne},
                      Flag("nesterov", false)};
  const Params adam = {
      {"betas", kFloats, Floats{0.9, 0.999}, {.min = 0, .max = 1, .excludes_max = true}},
      {"eps", kFloat, 1e-8, kPositive},
      Flag("amsgrad", false)};
  AddOptimizer(registry, "sgd", 0, sgd, SgdState);
  AddOptimizer(registry, "adam", 0, adam, AdamState);
  AddOptimizer(registry, "adamw", 0.01, adam, AdamState);
}

}  // namespace lockstep
