#include "core/train/model_warnings.h"

#include <algorithm>

#include "core/base/params.h"

namespace lockstep {

Strings ModelWarnings(const Job& job, const Dataset& data, const Model& model) {
  Strings notes;
  const auto outputs = static_cast<int64_t>(std::min(model.target_rule.max, kSize.max)) + 1;
  const int64_t classes = std::ssize(data.class_names);
  if (job.loss.type == "cross_entropy" && classes > 0 && classes < outputs) {
    notes.push_back(absl::StrCat("the model has ", outputs, " outputs but the data has ", classes,
                                 " classes; accuracy counts the other outputs as wrong answers, "
                                 "and predict leaves them out, so give the last layer ",
                                 classes));
  }
  constexpr int64_t kMostColours = 4;
  const Shape sample = SampleOf(data.inputs->shape());
  if (job.data.train.format != "image_folder" && sample.size() == 3 && sample[2] <= kMostColours &&
      std::min(sample[0], sample[1]) > kMostColours &&
      std::ranges::count(model.graph.nodes(), "conv2d", &Node::op) > 0) {
    notes.push_back(absl::StrCat(
        data.inputs->source(), " is read as ", sample[0], " channels of ", sample[1], " x ",
        sample[2], " pixels; if its last axis is the colour, save it as x.transpose(0, 3, 1, 2)"));
  }
  return notes;
}

}  // namespace lockstep
