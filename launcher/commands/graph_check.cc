#include "launcher/commands/graph_check.h"

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/model/graph_file.h"
#include "core/model/layer.h"
#include "launcher/preflight/reference_check.h"
#include "launcher/run/verify.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

void PrintGraph(const GraphFile& graph, const Shape& output, const std::string& device, bool json) {
  int64_t parameters = 0;
  int64_t trained = 0;
  for (const GraphFile::Tensor& tensor : graph.tensors) {
    if (tensor.is_parameter) parameters += tensor.spec.elements();
    if (tensor.is_parameter && tensor.requires_grad) trained += tensor.spec.elements();
  }
  if (json) {
    nlohmann::ordered_json figures = {{"parameters", parameters}, {"trained_parameters", trained}};
    for (const GraphFile::Input& input : graph.inputs)
      figures["inputs"][input.name] = input.spec.shape;
    figures["output"] = output;
    std::cout << figures.dump() << "\n";
    return;
  }
  const auto print = [](std::string_view label, const auto&... parts) {
    std::cout << absl::StrFormat("%-17s%s\n", label, OneLine(absl::StrCat(parts...)));
  };
  for (const GraphFile::Input& input : graph.inputs) {
    print("Input:", input.name, " ", FormatSampleShape(input.spec.shape), " ",
          DTypeName(input.spec.dtype));
  }
  print("Output:", FormatSampleShape(output));
  print("Parameters:", FormatCount(parameters), ", of which ", FormatCount(trained),
        " are trained");
  print("Reference batch:", "device ", device, " gives PyTorch's outputs and gradients");
}

absl::Status CheckGraph(Registry& registry, JobOptions job, const CheckFlags& options) {
  if (options.device_memory)
    return Invalid("--device-memory plans a job; name one whose model.graph is ", job.job);
  ModelSpec spec;
  spec.graph = std::exchange(job.job, "");
  LS_TRY_ASSIGN(spec.graph_file, ReadGraphFile(spec.graph));
  job.ranks = 1;
  LS_TRY_ASSIGN(const CheckedSetup setup, CheckSetup(registry, job));
  const Shape batch = Batched(1, spec.graph_file->inputs.front().spec.shape);
  LS_TRY_ASSIGN(const Model model, BuildForward(registry, spec, batch, {}));
  LS_TRY(RepeatReferenceBatch(registry, setup, spec));
  const Shape output = VisibleShape(model.graph, {model.output, model.output_is_channels_last});
  PrintGraph(*spec.graph_file, SampleOf(output), setup.file.device, options.json);
  return absl::OkStatus();
}

}  // namespace

bool IsGraphFolder(const std::string& path) {
  const std::filesystem::path folder = path;
  return !IsOurJobFile(folder / "job.yaml") && !Exists(folder / "metrics.jsonl") &&
         (Exists(folder / GraphFile::kName) || Exists(folder / GraphFile::kReference));
}

ExitCode CheckGraphFolder(Registry& registry, const JobOptions& job, const CheckFlags& options) {
  const absl::Status status = CheckGraph(registry, job, options);
  return status.ok() ? ExitCode::kDone : PrintSetupError(status);
}

}  // namespace lockstep
