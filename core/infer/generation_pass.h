#ifndef LOCKSTEP_CORE_INFER_GENERATION_PASS_H_
#define LOCKSTEP_CORE_INFER_GENERATION_PASS_H_

#include <functional>
#include <string_view>
#include <vector>

#include "core/model/model.h"

namespace lockstep {

// What a generator needs to know about particular ops. The registry has this entry under kName. Its
// models take the ids of one sequence, and their graphs have no results yet.
struct GenerationPass {
  static constexpr std::string_view kKind = "generation pass";
  static constexpr std::string_view kName = "default";

  // One layer's keys and values. A larger cache starts with the bytes of a smaller one.
  struct Cache {
    ValueId before;  // An input.
    ValueId after;   // The same with the new positions. It may be stored over `before`.
  };
  // A graph's new values.
  struct Additions {
    ValueId positions;  // An input, int32 [1, L]. It has each id's position.
    ValueId start;      // An input, int32 [1]. The ids go into the caches from here on.
    std::vector<Cache> caches;
  };

  // Takes a model as built for one position and for several. It succeeds if positions meet only in
  // causal attention, and otherwise says where else they may.
  std::function<absl::Status(const Model& one, const Model& several)> check;
  // Makes a model that has passed that check continue a sequence of up to `capacity` positions.
  std::function<absl::StatusOr<Additions>(Model&, int64_t capacity)> add_caches;
  // See LoadedModel::Widens.
  std::function<bool(const Node&, size_t input)> widens;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_GENERATION_PASS_H_
