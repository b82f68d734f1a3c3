// Every method divides the slow frequencies by `factor`, keeps the fast ones, and blends those
// between. They differ in which those are.

#include "ops/models/rope_scaling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "absl/strings/strip.h"
#include "ops/layers/positions.h"

namespace lockstep {
namespace {

constexpr std::string_view kRopeScaling = "rope_scaling.";
constexpr std::string_view kOriginalLength = "original_max_position_embeddings";

// Gives the share of a pair's frequency that stays as it is. It is clamped to [0, 1].
using KeptShare = std::function<double(int64_t pair, double frequency)>;

// Gives the settings of `rope_scaling`, under their own names and with their defaults.
absl::StatusOr<Attrs> ReadScaling(const Attrs& config) {
  Attrs given;
  for (const auto& [name, value] : config.entries()) {
    if (name.starts_with(kRopeScaling)) given.Set(absl::StripPrefix(name, kRopeScaling), value);
  }
  if (given.entries().empty()) return given;
  if (!given.Has("rope_type")) return Invalid("it has no rope_type; add that");
  using enum ParamType;
  const std::string& type = given.GetString("rope_type");
  Params params = {Required("rope_type", kString),
                   Required("factor", kFloat),
                   {std::string(kOriginalLength), kInt, config.Get("max_position_embeddings")}};
  if (type == "llama3") {
    params.insert(params.end(),
                  {Required("low_freq_factor", kFloat), Required("high_freq_factor", kFloat)});
  } else if (type == "yarn") {
    params.insert(params.end(), {{"beta_fast", kFloat, 32.0},
                                 {"beta_slow", kFloat, 1.0},
                                 Optional("attention_factor", kFloat)});
  }
  return CompleteAttrs(params, given);
}

double TurnsIn(const Attrs& scaling, double frequency) {
  return static_cast<double>(scaling.GetInt(kOriginalLength)) * frequency / (2 * std::numbers::pi);
}

// Llama 3 blends by the number of turns that a pair makes in the original context.
absl::StatusOr<KeptShare> KeptByLlama3(const Attrs& scaling) {
  const double low = scaling.GetFloat("low_freq_factor");
  const double high = scaling.GetFloat("high_freq_factor");
  if (high < low) return Invalid("high_freq_factor is below low_freq_factor; exchange them");
  return
      [=](int64_t, double frequency) { return (TurnsIn(scaling, frequency) - low) / (high - low); };
}

// YaRN blends by the pair's index, between the pairs that make `beta_fast` and `beta_slow` turns.
KeptShare KeptByYarn(const Attrs& scaling, int64_t head_dim, double theta) {
  const auto width = static_cast<double>(head_dim);
  const auto pair_with = [&](std::string_view turns) {
    return width / 2 * std::log(TurnsIn(scaling, 1) / scaling.GetFloat(turns)) / std::log(theta);
  };
  const double first = std::max(std::floor(pair_with("beta_fast")), 0.0);
  const double last = std::min(std::ceil(pair_with("beta_slow")), width - 1);
  const double span = first == last ? 1 : last - first;
  return [=](int64_t pair, double) { return 1 - (static_cast<double>(pair) - first) / span; };
}

}  // namespace

Params RopeScalingParams() {
  using enum ParamType;
  Params params = {{.name = "rope_type", .type = kString, .words = {"linear", "llama3", "yarn"}},
                   Optional("factor", kFloat, {.min = 1}),
                   Optional(std::string(kOriginalLength), kInt, kSize)};
  for (const char* name :
       {"low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor"}) {
    params.push_back(Optional(name, kFloat, kPositive));
  }
  for (Param& param : params) param.name.insert(0, kRopeScaling);
  return params;
}

absl::StatusOr<ScaledRotary> ScaleRotary(const Attrs& config, int64_t head_dim) {
  const double theta = config.GetFloat("rope_theta");
  ScaledRotary rotary = {RotaryFrequencies(head_dim, theta)};
  LS_TRY_ASSIGN(const Attrs scaling, At("rope_scaling", ReadScaling(config)));
  if (scaling.entries().empty()) return rotary;
  const double factor = scaling.GetFloat("factor");
  KeptShare kept_share = [](int64_t, double) { return 0.0; };
  if (const std::string& type = scaling.GetString("rope_type"); type == "llama3") {
    LS_TRY_ASSIGN(kept_share, At("rope_scaling", KeptByLlama3(scaling)));
  } else if (type == "yarn") {
    kept_share = KeptByYarn(scaling, head_dim, theta);
    rotary.gain = scaling.Has("attention_factor") ? scaling.GetFloat("attention_factor")
                                                  : 1 + 0.1 * std::log(factor);
  }
  for (int64_t pair = 0; double& frequency : rotary.frequencies) {
    const double kept = std::clamp(kept_share(pair++, frequency), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
  return rotary;
}

}  // namespace lockstep
