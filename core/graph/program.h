// The graph executor.

#ifndef LOCKSTEP_CORE_GRAPH_PROGRAM_H_
#define LOCKSTEP_CORE_GRAPH_PROGRAM_H_

#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/timeline.h"
#include "core/device/region.h"
#include "core/graph/kernel.h"
#include "core/graph/memory_plan.h"

namespace lockstep {

// A graph with its memory planned and its kernels prepared. One thread at a time may run it.
class Program {
 public:
  // Run calls `port_needed` for each port before it queues any work on that port, and `port_done`
  // as soon as all of that is queued. Before the first and from the second on, the caller or
  // another thread may use the port's region, while the program goes on.
  using PortHook = absl::FunctionRef<absl::Status(int port)>;
  // Run calls this at each exchange step, with this rank's values on the device. The callback
  // replaces them with their sums over all ranks, in the stream's order.
  using Exchange = absl::FunctionRef<absl::Status(double* values, int64_t count)>;

  // Lowers the graph first. While `timeline` records, Run notes each kernel's time there, as
  // EnqueueTimed does.
  static absl::StatusOr<Program> Compile(const Graph& source, Device& device,
                                         Timeline* timeline = nullptr);

  Program() = default;

  // Programs that run on one stream can share a workspace of the largest size among them.
  size_t workspace_bytes() const { return workspace_bytes_; }
  // Whether KernelDef::repeats_bits holds for every kernel.
  bool repeats_bits() const { return repeats_bits_; }
  // Whether Kernel::draws_own_masks holds for any kernel.
  bool draws_own_masks() const;
  // All kernels' Kernel::fallbacks, each sentence once.
  std::vector<std::string> fallbacks() const;

  // Queues the graph on `stream`, after the work that other streams have queued on the same ports.
  // Ports that the graph does not use may be null. Allocates nothing. The first form is for a graph
  // that runs on one rank alone.
  absl::Status Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports);
  absl::Status Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports,
                   PortHook port_needed, PortHook port_done, Exchange exchange);
  // For a program that runs inside a kernel, whose memory is already in use on `stream`. It must
  // have no exchange steps.
  absl::Status RunAt(Stream& stream, void* workspace, std::span<void* const> ports);

 private:
  struct Step {
    std::string op;
    std::unique_ptr<Kernel> kernel;
    std::vector<Location> operands;  // The inputs, then the outputs.
    size_t num_inputs = 0;
    std::vector<int> first_uses;  // Ports that no earlier step touches.
    std::vector<int> last_uses;   // Ports that no later step touches.
    int64_t exchanged = 0;        // The number of values, if this is an exchange step.
    std::vector<DType> dtypes;    // Of the operands.
    int label = 0;                // The step's label in the timeline.
  };

  void TouchPort(Location location, size_t bytes);
  void FindPortUses();
  absl::Status RunStep(const Step& step, Stream& stream, void* workspace,
                       absl::FunctionRef<void*(int port)> address_of);

  Timeline* timeline_ = nullptr;
  std::vector<Step> steps_;
  std::vector<size_t> port_bytes_;  // The least size of each port.
  std::vector<void*> addresses_;    // Room for one step's operands.
  size_t scratch_offset_ = 0;
  size_t workspace_bytes_ = 0;
  bool repeats_bits_ = true;
};

// Returns the number of values in each of the graph's exchange steps, in order. A rank that does
// not run the graph must still take part in them.
std::vector<int64_t> ExchangeSizes(const Graph& graph);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_PROGRAM_H_
