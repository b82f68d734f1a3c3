#include "core/collective/peer_rendezvous.h"

#include <algorithm>

#include "core/base/hash.h"

namespace lockstep {
namespace {

class PeerRendezvous : public Rendezvous {
 public:
  PeerRendezvous(std::shared_ptr<Rendezvous> group, std::unique_ptr<Communicator> peers)
      : group_(std::move(group)), peers_(std::move(peers)) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  absl::Status health() const override { return group_->health(); }
  NetworkLocation location() const override { return group_->location(); }

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration) override {
    return ExchangeOver(*peers_, name, value);
  }

 private:
  const std::shared_ptr<Rendezvous> group_;
  const std::unique_ptr<Communicator> peers_;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> ExchangeOver(Communicator& peers, std::string_view name,
                                                      std::string_view value) {
  struct Label {
    uint64_t name;
    size_t bytes;
  };
  const Label own = {HashBytes(name), value.size()};
  std::vector<Label> labels(peers.size());
  LS_TRY(peers.AllGather(&own, labels.data(), sizeof(own)));
  if (std::ranges::count(labels, own.name, &Label::name) != peers.size()) {
    return absl::FailedPreconditionError(absl::StrCat("not all ranks are in barrier '", name, "'"));
  }
  const size_t longest = std::ranges::max(labels, {}, &Label::bytes).bytes;
  std::string all(longest * peers.size(), '\0');
  value.copy(all.data() + peers.rank() * longest, value.size());
  LS_TRY(peers.AllGather(all.data() + peers.rank() * longest, all.data(), longest));
  std::vector<std::string> values;
  values.reserve(peers.size());
  for (const Label& label : labels)
    values.push_back(all.substr(values.size() * longest, label.bytes));
  return values;
}

absl::StatusOr<PeerChannel> ConnectPeerChannel(const Registry& registry,
                                               const std::shared_ptr<Rendezvous>& group,
                                               Device& device) {
  LS_TRY_ASSIGN(const CommunicatorDef* tcp, registry.Find<CommunicatorDef>("tcp"));
  LS_TRY_ASSIGN(auto peers, tcp->connect(*group, device, nullptr));
  Communicator* const sockets = peers.get();
  auto rendezvous = std::make_shared<PeerRendezvous>(group, std::move(peers));
  // If a link was cut at the end of a handshake, only its caller can tell, and only in a transfer.
  LS_TRY(rendezvous->Exchange("connected", "", kSetupTimeout).status());
  return PeerChannel{rendezvous, {rendezvous, sockets}};
}

}  // namespace lockstep
