// The optimizers' settings, and the coefficients that elementwise_math.inc takes at each step.

#ifndef LOCKSTEP_OPS_OPTIMIZERS_H_
#define LOCKSTEP_OPS_OPTIMIZERS_H_

#include <cmath>
#include <cstdint>

#include "core/model/step_scalars.h"

#ifdef __CUDACC__
#define LOCKSTEP_ON_ANY_DEVICE __host__ __device__
#else
#define LOCKSTEP_ON_ANY_DEVICE
#endif

namespace lockstep {

class Attrs;

// Ends the name of an optimizer's OptimizerDef::checksumming_op.
inline constexpr const char* kWithChecksums = "_with_checksums";

// The output of such an op. Each sum is of the words' terms, as core/device/checksum.h defines
// them, modulo 2^32.
struct UpdateChecksums {
  LOCKSTEP_ON_ANY_DEVICE UpdateChecksums operator+(const UpdateChecksums& other) const {
    return {read + other.read, written + other.written};
  }

  uint32_t read = 0;
  uint32_t written = 0;
};

// Turns the summed gradient into the direction to descend against.
struct Descent {
  float gradient_scale;
  float coupled_decay;
};

struct SgdCoefficients {
  Descent descent;
  float lr;
  float momentum;
  float gradient_share;
  bool nesterov;
};

struct AdamCoefficients {
  Descent descent;
  float weight_keep;
  float mean_rate;
  float square_keep;
  float square_rate;
  float step_size;
  float root_correction;
  float eps;
};

struct SgdSettings {
  explicit SgdSettings(const Attrs& attrs);

  LOCKSTEP_ON_ANY_DEVICE SgdCoefficients At(const StepScalars& s) const {
    return {{static_cast<float>(sign * s.gradient_scale), static_cast<float>(weight_decay)},
            static_cast<float>(s.lr),
            static_cast<float>(momentum),
            // As in PyTorch, the first gradient becomes the velocity undamped.
            static_cast<float>(s.step == 1 ? 1 : 1 - dampening),
            nesterov};
  }

  double sign;
  double weight_decay;
  double momentum;
  double dampening;
  bool nesterov;
};

struct AdamSettings {
  enum class Decay { kCoupled, kDecoupled };
  AdamSettings(const Attrs& attrs, Decay decay);

  LOCKSTEP_ON_ANY_DEVICE AdamCoefficients At(const StepScalars& s) const {
    return {{static_cast<float>(sign * s.gradient_scale), static_cast<float>(coupled_decay)},
            static_cast<float>(1 - s.lr * decoupled_decay),
            static_cast<float>(1 - beta1),
            static_cast<float>(beta2),
            static_cast<float>(1 - beta2),
            static_cast<float>(s.lr / (1 - std::pow(beta1, s.step))),
            static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, s.step))),
            static_cast<float>(eps)};
  }

  double sign;
  double coupled_decay;
  double decoupled_decay;
  double beta1;
  double beta2;
  double eps;
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_OPTIMIZERS_H_
