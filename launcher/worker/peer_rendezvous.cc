#include "launcher/worker/peer_rendezvous.h"

#include <algorithm>

#include "core/base/hash.h"
#include "core/collective/communicator.h"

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
    const Label own = {HashBytes(name), value.size()};
    std::vector<Label> labels(size());
    LS_TRY(peers_->AllGather(&own, labels.data(), sizeof(own)));
    if (std::ranges::count(labels, own.name, &Label::name) != size()) {
      return absl::FailedPreconditionError(
          absl::StrCat("not all ranks are in barrier '", name, "'"));
    }
    const size_t longest = std::ranges::max(labels, {}, &Label::bytes).bytes;
    std::string all(longest * size(), '\0');
    value.copy(all.data() + rank() * longest, value.size());
    LS_TRY(peers_->AllGather(all.data() + rank() * longest, all.data(), longest));
    std::vector<std::string> values;
    values.reserve(size());
    for (const Label& label : labels)
      values.push_back(all.substr(values.size() * longest, label.bytes));
    return values;
  }

 private:
  struct Label {
    uint64_t name;
    size_t bytes;
  };

  const std::shared_ptr<Rendezvous> group_;
  const std::unique_ptr<Communicator> peers_;
};

}  // namespace

absl::StatusOr<Saver::Channel> ConnectPeerChannel(const Registry& registry,
                                                  const std::shared_ptr<Rendezvous>& group,
                                                  Device& device) {
  LS_TRY_ASSIGN(const CommunicatorDef* tcp, registry.Find<CommunicatorDef>("tcp"));
  LS_TRY_ASSIGN(auto peers, tcp->connect(*group, device, nullptr));
  Communicator* const sockets = peers.get();
  auto rendezvous = std::make_shared<PeerRendezvous>(group, std::move(peers));
  // If a link was cut at the end of a handshake, only its caller can tell, and only in a transfer.
  LS_TRY(rendezvous->Exchange("connected", "", kSetupTimeout).status());
  return Saver::Channel{rendezvous, {rendezvous, sockets}};
}

}  // namespace lockstep
