#include "comm/store_rendezvous.h"

#include "absl/strings/escaping.h"
#include "core/base/text.h"
#include "core/cluster/access.h"

namespace lockstep::comm {

// With no token, the values are encrypted under one that everybody knows. That hides nothing, but
// tells a rank that another has a token.
StoreRendezvous::StoreRendezvous(int rank, int size, NetworkLocation location,
                                 std::string_view token, Share share,
                                 std::function<absl::Status()> health)
    : rank_(rank),
      size_(size),
      location_(std::move(location)),
      token_(token.empty() ? "" : StretchToken(token)),
      share_(std::move(share)),
      health_(std::move(health)) {}

absl::StatusOr<std::vector<std::string>> StoreRendezvous::Exchange(std::string_view name,
                                                                   std::string_view value,
                                                                   absl::Duration /*timeout*/) {
  const auto purpose_of = [&](int from) { return absl::StrCat(name, " of rank ", from); };
  LS_TRY_ASSIGN(std::vector<std::string> values,
                share_(absl::Base64Escape(Encrypt(token_, purpose_of(rank_), value))));
  CHECK_EQ(std::ssize(values), size_);
  std::vector<int> strangers;
  for (int from = 0; from < size_; ++from) {
    std::string message;
    std::optional<std::string> text;
    if (absl::Base64Unescape(values[from], &message))
      text = Decrypt(token_, purpose_of(from), message);
    if (!text) strangers.push_back(from);
    values[from] = text.value_or("");
  }
  if (strangers.empty()) return values;
  return absl::PermissionDeniedError(
      absl::StrCat("LOCKSTEP_TOKEN differs between rank ", rank_, " and ", NameRanks(strangers),
                   "; give it one value on all ranks, or set it on none"));
}

}  // namespace lockstep::comm
