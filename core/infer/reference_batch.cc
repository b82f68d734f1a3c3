// The reference file has "input.NAME" for each input, and for the training pass "output_gradient".
// Each result that PyTorch gave, "training", "evaluation" or "gradient.NAME", has a "tolerance."
// beside it, for the norm of the difference. A gradient is stored as its Sketch.

#include "core/infer/reference_batch.h"

#include <cmath>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "core/graph/autodiff.h"
#include "core/graph/program.h"
#include "core/model/layer.h"
#include "core/state/weights.h"
#include "core/state/weights_file.h"
#include "core/tensor/convert.h"

namespace lockstep {
namespace {

using Numbers = std::vector<float>;

// Adds the elements up in a few sums, with signs that look random. The norm of the difference of
// two sketches is about that of their tensors'.
Numbers Sketch(const Numbers& values) {
  constexpr uint64_t kSums = 31;
  Floats sums(kSums);
  for (uint64_t i = 0; i < values.size(); ++i) {
    const uint64_t mixed = i * 40503 % 65521;
    sums[i % kSums] += mixed * mixed % 65521 % 2 == 0 ? values[i] : -values[i];
  }
  return {sums.begin(), sums.end()};
}

// No dropout drops anything, and every other draw gives one quarter.
GraphFile WithoutDraws(GraphFile file) {
  const int64_t quarter = file.first_node();
  file.constants.push_back({{}, {0.25}});
  for (GraphFile::Pass* pass : {&file.training, &file.evaluation}) {
    const auto renumber = [&](int64_t& value) { value += value >= quarter ? 1 : 0; };
    renumber(pass->output);
    for (GraphFile::Node& node : pass->nodes) {
      std::ranges::for_each(node.inputs, renumber);
      if (node.op == "dropout" || node.op == "attention") node.attrs.Set("p", 0.0);
      if (node.op == "random") node = {"expand", {quarter}, {}, node.shape};
    }
  }
  return file;
}

class ReferenceRun {
 public:
  ReferenceRun(Device& device, Stream& stream, const TensorSources& reference)
      : device_(device), stream_(stream), reference_(reference) {}
  ~ReferenceRun() { stream_.Synchronize().IgnoreError(); }

  absl::Status Check(Model model, const TensorSources& stored, Mode mode) {
    Graph& graph = model.graph;
    LS_TRY_ASSIGN(const TensorSources weights, MatchWeights(model, stored, {}));
    for (const Variable& variable : model.variables)
      LS_TRY(Feed(graph, variable.value, weights.at(variable.name)));
    LS_TRY(Feed(graph, model.inputs, "input." + model.input_name));
    for (const FieldInput& field : model.fields)
      LS_TRY(Feed(graph, field.value, "input." + field.name));

    ValueId output = model.output;
    if (model.output_is_channels_last) {
      const Shape shape = graph.spec(output).shape;
      const int64_t pixels = NumElements(shape) / shape.front() / shape.back();
      LS_TRY_ASSIGN(
          output, graph.Apply("transpose", {graph.View(output, {shape[0], pixels, shape.back()})}));
    }
    LS_TRY(Want(graph, output, mode == Mode::kTraining ? "training" : "evaluation"));
    if (mode == Mode::kTraining) LS_TRY(WantGradients(model, output));

    LS_TRY_ASSIGN(program_, Program::Compile(graph, device_));
    LS_TRY_ASSIGN(workspace_, device_.Allocate(program_.workspace_bytes()));
    std::vector<Region*> ports;
    ports.reserve(regions_.size());
    for (Region& region : regions_) ports.push_back(&region);
    LS_TRY(program_.Run(stream_, workspace_, ports));
    for (const auto& [name, port] : results_) {
      Numbers values(regions_[port].size() / sizeof(float));
      LS_TRY(Download(stream_, values.data(), regions_[port]));
      LS_TRY(Compare(name, name.starts_with(kGradient) ? Sketch(values) : values));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr std::string_view kGradient = "gradient.";

  absl::StatusOr<TensorSource> Find(const std::string& name, int64_t elements) const {
    const auto found = reference_.find(name);
    if (found != reference_.end() && found->second.spec.elements() == elements)
      return found->second;
    return Invalid("the reference batch has no fitting '", name, "'; import the model again");
  }

  template <typename T>
  static absl::StatusOr<std::vector<T>> ElementsOf(const TensorSource& source) {
    std::vector<T> all(source.spec.elements());
    LS_TRY(ForEachPiece(source, [&](Range piece, std::string_view bytes) {
      ReadElements({{source.spec.dtype, {piece.size()}}, std::span(bytes).data()}, 0,
                   std::span(all).subspan(piece.begin, piece.size()));
      return absl::OkStatus();
    }));
    return all;
  }

  absl::StatusOr<Numbers> Read(const std::string& name, int64_t elements) const {
    LS_TRY_ASSIGN(const TensorSource source, Find(name, elements));
    return ElementsOf<float>(source);
  }

  absl::StatusOr<int> AddPort(const TensorSpec& spec) {
    LS_TRY_ASSIGN(regions_.emplace_back(), Region::OnDevice(device_, spec.bytes()));
    return static_cast<int>(regions_.size()) - 1;
  }

  absl::Status Feed(Graph& graph, ValueId input, const TensorSource& source) {
    LS_TRY_ASSIGN(const int port, AddPort(graph.spec(input)));
    graph.Bind(input, {port});
    const auto upload = [&](const auto& elements) {
      return elements.ok() ? Upload(stream_, regions_[port], elements->data()) : elements.status();
    };
    const DType dtype = graph.spec(input).dtype;
    if (dtype == DType::kF32) return upload(ElementsOf<float>(source));
    if (dtype == DType::kI32) return upload(ElementsOf<int32_t>(source));
    return upload(ElementsOf<int64_t>(source));
  }

  absl::Status Feed(Graph& graph, ValueId input, const std::string& name) {
    LS_TRY_ASSIGN(const TensorSource source, Find(name, graph.spec(input).elements()));
    return Feed(graph, input, source);
  }

  absl::Status Want(Graph& graph, ValueId value, const std::string& name) {
    LS_TRY_ASSIGN(const int port, AddPort(graph.spec(value)));
    graph.Store(value, {port});
    results_.emplace_back(name, port);
    return absl::OkStatus();
  }

  absl::Status WantGradients(Model& model, ValueId output) {
    Graph& graph = model.graph;
    const ValueId upstream = graph.Input(graph.spec(output));
    LS_TRY(Feed(graph, upstream, "output_gradient"));
    std::vector<ValueId> trained;
    Strings names;
    for (const Variable& variable : model.variables) {
      if (!variable.is_parameter || variable.frozen) continue;
      trained.push_back(variable.value);
      names.push_back(absl::StrCat(kGradient, variable.name));
    }
    LS_TRY_ASSIGN(const auto gradients, Differentiate(graph, output, upstream, trained));
    for (size_t i = 0; i < trained.size(); ++i) {
      if (gradients[i]) {
        LS_TRY(Want(graph, *gradients[i], names[i]));
      } else if (reference_.contains(names[i])) {
        LS_TRY(Compare(names[i], Sketch({})));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Compare(const std::string& name, const Numbers& values) const {
    LS_TRY_ASSIGN(const Numbers expected, Read(name, std::ssize(values)));
    LS_TRY_ASSIGN(const Numbers tolerance, Read("tolerance." + name, 1));
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      error += std::pow(double{values[i]} - expected[i], 2);
      size += std::pow(double{expected[i]}, 2);
    }
    if (std::sqrt(error) <= tolerance.front()) return absl::OkStatus();
    const std::string what = name.starts_with(kGradient)
                                 ? "the gradient of " + name.substr(kGradient.size())
                                 : "the output in " + name;
    return Invalid(absl::StrFormat(
        "on the reference batch, %s differs from PyTorch's by %.2g of its size, where rounding "
        "explains at most %.2g; if no file of the folder has changed, please report this",
        what, std::sqrt(error / size), tolerance.front() / std::sqrt(size)));
  }

  Device& device_;
  Stream& stream_;
  const TensorSources& reference_;
  std::vector<Region> regions_;  // By port.
  std::vector<std::pair<std::string, int>> results_;
  Program program_;
  Buffer workspace_;
};

absl::StatusOr<TensorSources> OpenTensors(const std::string& path, InputFiles& files) {
  LS_TRY_ASSIGN(const InputFile file, files.Open(path));
  LS_TRY_ASSIGN(WeightsFile weights, At(path, WeightsFile::Open(file)));
  return std::move(weights.tensors);
}

}  // namespace

absl::Status CheckReferenceBatch(const Registry& registry, const GraphFile& file,
                                 const std::string& folder, Device& device) {
  const std::filesystem::path path = folder;
  InputFiles files;
  LS_TRY_ASSIGN(const TensorSources weights, OpenTensors(path / GraphFile::kWeights, files));
  LS_TRY_ASSIGN(const TensorSources reference, OpenTensors(path / GraphFile::kReference, files));
  const auto first = reference.find("input." + file.inputs.front().name);
  if (first == reference.end() || first->second.spec.shape.empty() ||
      first->second.spec.elements() == 0) {
    return Invalid(folder, ": its reference batch is of another model; import the model again");
  }
  const ModelSpec spec = {.graph_file = std::make_shared<GraphFile>(WithoutDraws(file))};
  LS_TRY_ASSIGN(const std::unique_ptr<Stream> stream, device.NewStream("compute"));
  for (const Mode mode : {Mode::kEvaluation, Mode::kTraining}) {
    LS_TRY_ASSIGN(Model model,
                  At(folder, BuildForward(registry, spec, first->second.spec.shape, {}, mode)));
    LS_TRY(At(folder,
              ReferenceRun(device, *stream, reference).Check(std::move(model), weights, mode)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
