#include "core/model/graph_file.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/strings/escaping.h"
#include "core/base/file.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kGraphFormat = "lockstep-graph";
constexpr int64_t kGraphVersion = 1;
constexpr std::string_view kChecksumKey = "\"crc32\"";
constexpr int kDeepestNesting = 6;
constexpr size_t kMostAxes = 16;

std::string_view BeforeChecksum(std::string_view text) {
  return text.substr(0, text.rfind(kChecksumKey));
}

// Carriage returns are left out, because git may add them on Windows.
std::string GraphChecksum(std::string_view text) {
  std::string bytes(BeforeChecksum(text));
  std::erase(bytes, '\r');
  return absl::StrCat(absl::Hex(
      crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()), absl::kZeroPad8));
}

const Json::array_t& ListOf(const Json& list) { return list.get_ref<const Json::array_t&>(); }

absl::StatusOr<Ints> ReadInts(const Json& list) {
  if (std::ranges::all_of(ListOf(list), &Json::is_number_integer)) return list.get<Ints>();
  return Invalid("a list of whole numbers holds something else");
}

absl::StatusOr<Shape> ReadShape(const Json& owner) {
  LS_TRY_ASSIGN(Shape shape, ReadInts(owner.at("shape")));
  LS_TRY(CheckShape(shape));
  if (shape.size() <= kMostAxes && NumElements(shape) > 0) return shape;
  return Invalid("the shape ", FormatShape(shape), " is empty or has too many axes");
}

absl::StatusOr<TensorSpec> ReadSpec(const Json& owner, std::initializer_list<DType> dtypes) {
  LS_TRY_ASSIGN(Shape shape, ReadShape(owner));
  const auto name = owner.at("dtype").get<std::string>();
  const auto* dtype = std::ranges::find(dtypes, name, DTypeName);
  if (dtype == dtypes.end()) return Invalid("the type '", name, "' is unknown");
  return TensorSpec{*dtype, std::move(shape)};
}

absl::StatusOr<GraphFile::Constant> ReadConstant(const Json& entry) {
  LS_TRY_ASSIGN(Shape shape, ReadShape(entry));
  std::string bytes;
  if (!absl::Base64Unescape(entry.at("base64").get<std::string>(), &bytes) ||
      bytes.size() != NumElements(shape) * sizeof(float)) {
    return Invalid("a constant's bytes do not fit its shape ", FormatShape(shape));
  }
  std::vector<float> values(NumElements(shape));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return GraphFile::Constant{std::move(shape), std::move(values)};
}

Attr ReadAttr(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (const absl::StatusOr<Ints> ints = ReadInts(value); ints.ok()) return *ints;
  return value.get<Floats>();
}

absl::StatusOr<GraphFile::Pass> ReadPass(const Json& json, int64_t first_node) {
  GraphFile::Pass pass;
  const auto is_earlier = [&](int64_t value) {
    return value >= 0 && value < first_node + std::ssize(pass.nodes);
  };
  for (const Json& entry : ListOf(json.at("nodes"))) {
    GraphFile::Node node = {.op = entry.at("op"), .module = entry.at("module")};
    LS_TRY_ASSIGN(node.inputs, ReadInts(entry.at("inputs")));
    LS_TRY_ASSIGN(node.shape, ReadShape(entry));
    if (!std::ranges::all_of(node.inputs, is_earlier))
      return Invalid("node ", pass.nodes.size(), " reads a value that is not before it");
    for (const auto& [name, value] : entry.at("attrs").get_ref<const Json::object_t&>())
      node.attrs.Set(name, ReadAttr(value));
    pass.nodes.push_back(std::move(node));
  }
  LS_TRY_ASSIGN(const Ints output, ReadInts(Json::array({json.at("output")})));
  pass.output = output.front();
  if (!is_earlier(pass.output)) return Invalid("the output is no value");
  return pass;
}

absl::Status CheckDistinct(const Strings& names) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (name.empty() || !seen.insert(name).second)
      return Invalid("the name '", name, "' is empty or used twice");
  }
  return absl::OkStatus();
}

absl::Status ReadContents(const Json& json, GraphFile& file) {
  using enum DType;
  Strings names;
  for (const Json& entry : ListOf(json.at("inputs"))) {
    LS_TRY_ASSIGN(TensorSpec spec, ReadSpec(entry, {kF32, kI64, kBool}));
    file.inputs.push_back({names.emplace_back(entry.at("name")), std::move(spec)});
  }
  if (names.empty()) return Invalid("the model has no input");
  LS_TRY(CheckDistinct(std::exchange(names, {})));
  for (const Json& entry : ListOf(json.at("tensors"))) {
    LS_TRY_ASSIGN(TensorSpec spec, ReadSpec(entry, {kF32, kI64}));
    const GraphFile::Tensor& tensor = file.tensors.emplace_back(
        names.emplace_back(entry.at("name")), std::move(spec), entry.at("parameter").get<bool>(),
        entry.at("requires_grad").get<bool>(), entry.at("aliases").get<Strings>());
    if (tensor.is_parameter && tensor.spec.dtype != kF32)
      return Invalid("the parameter '", tensor.name, "' is not float32");
    names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
  }
  LS_TRY(CheckDistinct(names));
  for (const Json& entry : ListOf(json.at("constants"))) {
    LS_TRY_ASSIGN(file.constants.emplace_back(), ReadConstant(entry));
  }
  LS_TRY_ASSIGN(file.training, ReadPass(json.at("training"), file.first_node()));
  LS_TRY_ASSIGN(file.evaluation, ReadPass(json.at("evaluation"), file.first_node()));
  return absl::OkStatus();
}

absl::Status DamagedGraph(std::string_view cause) {
  return Invalid("the graph file is damaged (", cause,
                 "); copy it again, or write it again with lockstep.from_torch");
}

}  // namespace

absl::StatusOr<std::shared_ptr<const GraphFile>> ParseGraphFile(std::string text) {
  auto file = std::make_shared<GraphFile>();
  file->checksum = GraphChecksum(text);
  try {
    const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
      return depth <= kDeepestNesting;
    };
    const Json json = Json::parse(text, shallow);
    if (!json.is_object() || json.value("format", Json()) != kGraphFormat)
      return Invalid("this is not a graph file; name a folder that lockstep.from_torch wrote");
    if (json.at("crc32") != file->checksum) return DamagedGraph("its checksum is wrong");
    if (json.at("version") != kGraphVersion) {
      return Invalid("the graph file has version ", json["version"].dump(), ", but this Lockstep ",
                     "reads version ", kGraphVersion, "; upgrade Lockstep");
    }
    if (const absl::Status read = ReadContents(json, *file); !read.ok())
      return DamagedGraph(read.message());
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return DamagedGraph(what.substr(what.find(' ') + 1, 200));
  }
  file->text = std::move(text);
  return file;
}

absl::StatusOr<std::shared_ptr<const GraphFile>> ReadGraphFile(const std::string& folder) {
  const std::string path = std::filesystem::path(folder) / GraphFile::kName;
  if (!Exists(path)) {
    return Invalid(folder, " has no ", GraphFile::kName,
                   "; name a folder that lockstep.from_torch wrote");
  }
  LS_TRY_ASSIGN(std::string text, ReadFile(path, GraphFile::kMaxBytes));
  return At(path, ParseGraphFile(std::move(text)));
}

std::string WithGraphChecksum(std::string_view text) {
  return absl::StrCat(BeforeChecksum(text), kChecksumKey, ": \"", GraphChecksum(text), "\"}\n");
}

}  // namespace lockstep
