#include "launcher/commands/attention_probe.h"

#include "core/graph/program.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

absl::StatusOr<std::string> PrepareAttention(const Registry& registry, const std::string& kind) {
  LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>(kind));
  LS_TRY_ASSIGN(const auto device, def->open({.precision = Precision::kBf16}));
  Graph graph(registry, {Precision::kBf16});
  const ValueId qkv = graph.Input({DType::kF32, {2, 128, 384}}, Location{0});
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("attention", {qkv},
                                             {{"heads", 2},
                                              {"kv_heads", 2},
                                              {"packed", true},
                                              {"is_causal", true},
                                              {"p", 0.0},
                                              {"layer", 0}}));
  graph.Store(y, {1});
  LS_TRY_ASSIGN(const Program program, Program::Compile(graph, *device));
  const std::vector<std::string> fallbacks = program.fallbacks();
  return fallbacks.empty() ? "the fast kernel is ready" : fallbacks.front();
}

}  // namespace

std::string ProbeAttention(const Registry& registry, const std::string& device_kind) {
  const auto text = [](const absl::StatusOr<std::string>& answer) {
    return answer.ok() ? *answer : absl::StrCat("failed: ", answer.status().message());
  };
  return text(AskForkedProcess([&] { return text(PrepareAttention(registry, device_kind)); },
                               absl::Minutes(1)));
}

}  // namespace lockstep
