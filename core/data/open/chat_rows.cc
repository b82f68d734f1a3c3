#include "core/data/open/chat_rows.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/data/open/packing.h"

namespace lockstep {
namespace {

constexpr int64_t kRowMultiple = 16;  // The kernels' tiles are multiples of this.

void NoteHowFull(const ChosenChats& chats, const Packing& packing, int64_t length, Strings& notes) {
  constexpr double kWastefulPercent = 50;
  int64_t tokens = 0;
  for (int64_t row = 0; row < packing.rows(); ++row) tokens += packing.TokensIn(row);
  const double percent =
      100 * static_cast<double>(tokens) / static_cast<double>(packing.rows() * length);
  const std::string rows = absl::StrFormat("%s of %s, %.1f%% full", Plural(packing.rows(), "row"),
                                           Plural(length, "token"), percent);
  if (chats.source.packs) {
    notes.push_back(absl::StrCat(chats.name, " packs ",
                                 Plural(chats.dataset.size(), "conversation"), " into ", rows));
  } else if (percent < kWastefulPercent && chats.name == "data.train") {
    notes.push_back(
        absl::StrCat(chats.name, " has ", rows, "; pack: true would spend less time on padding"));
  }
}

}  // namespace

absl::StatusOr<int64_t> PutChatsInRows(std::span<const ChosenChats> all, int64_t at_least,
                                       int64_t ignored_target, InputFiles& files, Strings& notes) {
  std::vector<Packing> packings;
  RowLayout layout = {.length = at_least, .ignored_target = ignored_target};
  int64_t limit = 0;
  for (const auto& [name, source, cache_key, dataset] : all) {
    LS_TRY_ASSIGN(Packing packing,
                  Packing::Create(*dataset.fields.front().column, source.sequence_length,
                                  source.packs, cache_key, files));
    for (int64_t row = 0; row < packing.rows(); ++row)
      layout.length = std::max(layout.length, packing.TokensIn(row));
    limit = std::max(limit, source.sequence_length);
    layout.has_segments |= source.packs;
    packings.push_back(std::move(packing));
  }
  layout.length = std::min(limit, DivideRoundingUp(layout.length, kRowMultiple) * kRowMultiple);
  for (size_t i = 0; i < all.size(); ++i) {
    NoteHowFull(all[i], packings[i], layout.length, notes);
    all[i].dataset = LayOutRows(all[i].dataset, packings[i], layout);
  }
  return layout.length;
}

}  // namespace lockstep
