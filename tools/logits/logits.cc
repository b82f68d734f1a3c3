// Writes a model's raw outputs, which `lockstep predict` does not show, for comparisons with
// PyTorch.
//
//   logits JOB.yaml IN.safetensors OUT.safetensors
//
// Each file has one tensor, "batch". The input's type must be the model's: float32, or int32 for
// ids.

#include <iostream>

#include "core/infer/predictor.h"
#include "launcher/job_file/job_file.h"
#include "launcher/job_file/overlay.h"
#include "lockstep/builtins.h"

namespace lockstep {
namespace {

absl::Status WriteLogits(const std::string& job, const std::string& in, const std::string& out) {
  const Registry registry = BuiltinRegistry();
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(job, {}));
  LS_TRY_ASSIGN(const JobFile file, ReadJobFile(registry, std::move(tree)));
  LS_TRY_ASSIGN(const auto bytes, MapForReading(in));
  LS_TRY_ASSIGN(NamedTensors tensors, At(in, ParseSafetensors(bytes->bytes())));
  const TensorView batch = tensors["batch"];
  if (batch.spec.shape.size() < 2) return Invalid(in, " has no 'batch' with two or more axes");
  LS_TRY_ASSIGN(
      const auto predictor,
      Predictor::Create(registry, file.job, {file.device, 1, SampleOf(batch.spec.shape)}));
  const DType wanted = predictor->model().input_rule.dtype;
  if (batch.spec.dtype != wanted) return Invalid(in, ": the model takes ", DTypeName(wanted));
  LS_TRY_ASSIGN(const Predictor::Output output, predictor->Run(batch.spec.shape, batch.data));
  tensors = {{"batch",
              {{DType::kF32, output.shape}, reinterpret_cast<const char*>(output.values.data())}}};
  return WriteFileDurably(out, SafetensorsFile(tensors).pieces());
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 4 ? lockstep::WriteLogits(argv[1], argv[2], argv[3])
                : lockstep::Invalid("usage: logits JOB.yaml IN.safetensors OUT.safetensors");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
