#include "launcher/preflight/reference_check.h"

#include "core/infer/reference_batch.h"
#include "launcher/system/process.h"

namespace lockstep {

bool HasReferenceBatch(const ModelSpec& model) {
  const std::filesystem::path folder = model.graph;
  return model.graph_file && Exists(folder / GraphFile::kReference) &&
         Exists(folder / GraphFile::kWeights);
}

absl::Status RepeatReferenceBatch(const Registry& registry, const CheckedSetup& setup,
                                  const ModelSpec& model) {
  const auto check = [&]() -> absl::Status {
    LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>(setup.file.device));
    LS_TRY_ASSIGN(const auto device, def->open({.threads = setup.threads * setup.ranks,
                                                .precision = Precision::kFp32}));
    return CheckReferenceBatch(registry, *model.graph_file, model.graph, *device);
  };
  // The answer is the status code as one byte, and then the message.
  const auto answer = [&] {
    const absl::Status status = check();
    return absl::StrCat(std::string(1, static_cast<char>(status.code())), status.message());
  };
  LS_TRY_ASSIGN(const std::string text, At("repeating the reference batch of " + model.graph,
                                           AskForkedProcess(answer, absl::Hours(1))));
  return At(model.origin, absl::Status(static_cast<absl::StatusCode>(text[0]), text.substr(1)));
}

}  // namespace lockstep
