#include "launcher/commands/chat_sample.h"

#include <algorithm>
#include <iostream>
#include <vector>

#include "core/base/text.h"
#include "launcher/python/tokenizing.h"
#include "launcher/system/printable.h"

namespace lockstep {
namespace {

absl::StatusOr<std::vector<int32_t>> ReadFirstRow(const Column& column) {
  std::vector<int32_t> values(column.sample_elements());
  LS_TRY(column.Read(0, {0, std::ssize(values)}, DType::kI32, values.data()));
  return values;
}

}  // namespace

absl::Status PrintChatSample(const JobPlan& plan) {
  const DataSpec& spec = plan.job().data;
  const Tokenizer& tokenizer = plan.data().record.tokenizer;
  if (spec.train.format != "chat" || tokenizer.empty()) return absl::OkStatus();
  const Dataset& rows = *plan.data(Mode::kTraining);
  LS_TRY_ASSIGN(std::vector<int32_t> ids, ReadFirstRow(*rows.inputs));
  LS_TRY_ASSIGN(std::vector<int32_t> targets, ReadFirstRow(*rows.targets));
  for (const Field& field : rows.fields) {
    if (field.name != kSegmentIds) continue;
    LS_TRY_ASSIGN(const std::vector<int32_t> segments, ReadFirstRow(*field.column));
    targets.resize(std::ranges::count(segments, segments.front()));
  }
  while (targets.size() > 1 && targets.back() == spec.ignored_target) targets.pop_back();
  ids.resize(targets.size());
  if (targets.back() != spec.ignored_target) ids.push_back(targets.back());
  std::vector<bool> is_trained(ids.size());
  for (size_t i = 1; i < ids.size(); ++i) is_trained[i] = targets[i - 1] != spec.ignored_target;

  std::cout << "\nThe first conversation, " << OneLine(rows.inputs->Locate(0, 0)) << ", has "
            << Plural(std::ssize(ids), "token") << ", and is trained on "
            << FormatCount(std::ranges::count(is_trained, true)) << ":\n";
  std::string text;
  LS_TRY(ShowChatInPython(tokenizer, ids, is_trained, [&](std::string_view part) {
    text += part;
    return absl::OkStatus();
  }));
  std::cout << text;
  return absl::OkStatus();
}

}  // namespace lockstep
