#include "core/graph/program.h"

#include <algorithm>
#include <map>

namespace lockstep {
namespace {

class CopyKernel : public Kernel {
 public:
  explicit CopyKernel(size_t bytes) : bytes_(bytes) {}

  absl::Status Run(const KernelArgs& args) override {
    return args.stream.Copy(args.outputs[0], args.inputs[0], bytes_);
  }

 private:
  size_t bytes_;
};

// Running in place means that nothing else needs the first result.
bool CanFuse(const Graph& graph, const MemoryPlan& plan, const Node& first, const Node& second,
             const Device& device) {
  if (first.outputs.size() != 1 || second.inputs.size() != 1 || second.outputs.size() != 1)
    return false;
  const ValueId result = first.outputs[0];
  const auto is_result = [&](ValueId value) {
    return plan.locations[value].port == plan.locations[result].port &&
           plan.locations[value].offset == plan.locations[result].offset &&
           graph.spec(value).bytes() == graph.spec(result).bytes();
  };
  return is_result(second.inputs[0]) && is_result(second.outputs[0]) &&
         graph.registry()
             .Find<KernelDef>(KernelName(FusedOp(first.op, second.op), device.info().kind))
             .ok();
}

KernelOrError PrepareKernel(const Graph& graph, const std::string& op, const Node& node,
                            Device& device) {
  const auto def = graph.registry().Find<KernelDef>(KernelName(op, device.info().kind));
  if (!def.ok()) return absl::UnimplementedError("no kernel for device " + device.info().kind);
  return (*def)->prepare(
      {device, graph.SpecsOf(node.inputs), graph.SpecsOf(node.outputs), node.attrs});
}

}  // namespace

absl::StatusOr<Program> Program::Compile(const Graph& graph, Device& device) {
  const MemoryPlan plan = PlanMemory(graph);
  Program program;
  size_t scratch_bytes = 0;
  for (size_t i = 0; i < plan.nodes.size(); ++i) {
    const Node& node = graph.nodes()[plan.nodes[i]];
    Step step = {.op = node.op, .num_inputs = node.inputs.size()};
    if (i + 1 < plan.nodes.size() &&
        CanFuse(graph, plan, node, graph.nodes()[plan.nodes[i + 1]], device)) {
      step.op = FusedOp(node.op, graph.nodes()[plan.nodes[++i]].op);
    }
    LS_TRY_ASSIGN(step.kernel, At(step.op, PrepareKernel(graph, step.op, node, device)));
    scratch_bytes = std::max(scratch_bytes, step.kernel->scratch_bytes());
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        step.operands.push_back(plan.locations[value]);
        program.TouchPort(plan.locations[value], graph.spec(value).bytes());
      }
    }
    program.steps_.push_back(std::move(step));
  }
  for (const auto& [target, source, bytes] : plan.copies) {
    program.steps_.push_back({"copy", std::make_unique<CopyKernel>(bytes), {source, target}, 1});
    program.TouchPort(source, bytes);
    program.TouchPort(target, bytes);
  }
  for (const Step& step : program.steps_) {
    program.addresses_.resize(std::max(program.addresses_.size(), step.operands.size()));
  }
  program.FindPortUses();
  program.scratch_offset_ = plan.workspace_bytes;
  program.workspace_bytes_ = plan.workspace_bytes + scratch_bytes;
  return program;
}

void Program::TouchPort(Location location, size_t bytes) {
  if (location.port == kWorkspacePort) return;
  port_bytes_.resize(std::max<size_t>(port_bytes_.size(), location.port + 1));
  port_bytes_[location.port] = std::max(port_bytes_[location.port], location.offset + bytes);
}

void Program::FindPortUses() {
  std::map<int, Step*> last_user;
  for (Step& step : steps_) {
    for (const Location& operand : step.operands) {
      if (operand.port == kWorkspacePort) continue;
      if (!last_user.contains(operand.port)) step.first_uses.push_back(operand.port);
      last_user[operand.port] = &step;
    }
  }
  for (const auto& [port, step] : last_user) step->last_uses.push_back(port);
}

absl::Status Program::Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports) {
  return Run(stream, workspace, ports, [](int) { return absl::OkStatus(); });
}

absl::Status Program::Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports,
                          PortDone port_done) {
  CHECK(workspace.size() >= workspace_bytes_ && ports.size() >= port_bytes_.size());
  for (const Step& step : steps_) {
    for (const int port : step.first_uses) {
      CHECK(ports[port] != nullptr && ports[port]->size() >= port_bytes_[port]) << "port " << port;
      LS_TRY(ports[port]->BeginUse(stream));
    }
    std::ranges::transform(step.operands, addresses_.begin(), [&](const Location& operand) {
      return (operand.port == kWorkspacePort ? workspace.data() : ports[operand.port]->data()) +
             operand.offset;
    });
    const std::span<void* const> addresses(addresses_.data(), step.operands.size());
    LS_TRY(At(step.op, step.kernel->Run({stream, addresses.first(step.num_inputs),
                                         addresses.subspan(step.num_inputs),
                                         workspace.data() + scratch_offset_})));
    for (const int port : step.last_uses) {
      LS_TRY(ports[port]->EndUse(stream));
      LS_TRY(port_done(port));
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
