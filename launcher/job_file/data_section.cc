#include "launcher/job_file/data_section.h"

namespace lockstep {
namespace {

using enum ParamType;

absl::StatusOr<DataSource> ReadSource(const Section& data, std::string_view key) {
  LS_TRY_ASSIGN(Section source, data.Require(key));
  const Param format = {
      .name = "format", .type = kString, .words = {"idx", "npy"}, .required = true};
  if (source.Get("format") != nullptr) LS_TRY(source.Peek(format).status());
  LS_TRY_ASSIGN(
      const Attrs attrs,
      source.Read({.params = {format, Required("inputs", kPath), Required("targets", kPath)},
                   .unavailable = {"split", "max_samples"}}));
  // Errors about the files point at a --set, if one changed them.
  std::string origin = source.origin();
  for (const char* changed : {"format", "inputs", "targets"}) {
    if (source.OriginOf(changed).starts_with("--set")) origin = source.OriginOf(changed);
  }
  return DataSource{attrs.GetString("format"), attrs.GetString("inputs"),
                    attrs.GetString("targets"), origin};
}

absl::StatusOr<Normalization> ReadNormalization(const Section& data) {
  if (!data.Get("normalize")->is(YamlNode::Kind::kMap)) {
    return Invalid(data.OriginOf("normalize"), ": write data.normalize as {mean: 0.5, std: 0.25}");
  }
  LS_TRY_ASSIGN(Section normalize, data.Require("normalize"));
  LS_TRY_ASSIGN(const Attrs attrs,
                normalize.Read({{{"mean", kFloats, 0.0}, {"std", kFloats, 1.0, {.min = 1e-30}}}}));
  return Normalization{attrs.GetFloats("mean"), attrs.GetFloats("std"), normalize.origin()};
}

}  // namespace

absl::Status ReadData(const Section& root, DataSpec& spec) {
  LS_TRY_ASSIGN(Section data, root.Require("data"));
  LS_TRY_ASSIGN(const Attrs attrs,
                data.Read({.params = {Flag("shuffle", true), Flag("drop_last", false)},
                           .nested = {"train", "eval", "normalize"},
                           .unavailable = {"augment"}}));
  spec.shuffle = attrs.GetBool("shuffle");
  spec.drop_last = attrs.GetBool("drop_last");
  LS_TRY_ASSIGN(spec.train, ReadSource(data, "train"));
  if (data.Get("eval") != nullptr) {
    LS_TRY_ASSIGN(spec.eval, ReadSource(data, "eval"));
  }
  if (data.Get("normalize") != nullptr) {
    LS_TRY_ASSIGN(spec.normalize, ReadNormalization(data));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
