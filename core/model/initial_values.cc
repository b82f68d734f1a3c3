#include "core/model/initial_values.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "core/base/hash.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

double Draw(const Initializer& init, uint64_t bits) {
  switch (init.kind) {
    case Initializer::Kind::kConstant:
      break;
    case Initializer::Kind::kUniform:
      return init.scale * (2 * ToUnitInterval(bits) - 1);
    case Initializer::Kind::kNormal:  // Box-Muller
      return init.scale * std::sqrt(-2 * std::log(ToUnitInterval(bits))) *
             std::cos(2 * std::numbers::pi * ToUnitInterval(Mix(bits)));
  }
  return init.scale;
}

}  // namespace

void Initialize(const Variable& variable, uint64_t seed, char* data) {
  const Initializer& init = variable.initializer;
  if (variable.spec.dtype == DType::kI64) {
    std::ranges::fill(std::span(reinterpret_cast<int64_t*>(data), variable.spec.elements()),
                      static_cast<int64_t>(init.scale));
    return;
  }
  const uint64_t key = Derive(KeyFor(seed, Purpose::kInitialWeights), HashBytes(variable.name));
  const std::span values(reinterpret_cast<float*>(data), variable.spec.elements());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(Draw(init, Derive(key, i)));
  }
  if (init.zero_row) {
    const size_t width = values.size() / variable.spec.shape.front();
    std::ranges::fill(values.subspan(*init.zero_row * width, width), 0.0F);
  }
}

}  // namespace lockstep
