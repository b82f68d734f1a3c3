// The communicators that the contract suite tests, by names such as "staged_tcp" (on the simulated
// device), "split_host" (on machines of two ranks and of one) and "tcp_by_ring".

#ifndef LOCKSTEP_TESTS_BACKENDS_SUBJECT_H_
#define LOCKSTEP_TESTS_BACKENDS_SUBJECT_H_

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/collective/ladder.h"
#include "tests/support/ranks.h"

namespace lockstep::test {

// Passes every call on, for subclasses to change a few.
class ForwardingRendezvous : public Rendezvous {
 public:
  explicit ForwardingRendezvous(Rendezvous& inner) : inner_(inner) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  absl::Status health() const override { return inner_.health(); }
  NetworkLocation location() const override { return inner_.location(); }
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    return inner_.Exchange(name, value, timeout);
  }

 private:
  Rendezvous& inner_;
};

class Subject : private ForwardingRendezvous {
 public:
  Subject(std::string_view name, Rendezvous& group, Device& device,
          const Registry& registry = Builtins(), LinkTap* tap = nullptr)
      : ForwardingRendezvous(group) {
    absl::ConsumePrefix(&name, "staged_");
    is_split_ = absl::ConsumePrefix(&name, "split_");
    const std::pair<std::string, std::string> parts = absl::StrSplit(name, "_by_");
    communicator_ =
        Must(ConnectCommunicator(registry, parts.first, *this, device, tap, parts.second));
  }

  Communicator* operator->() const { return communicator_.get(); }
  Communicator& operator*() const { return *communicator_; }

 private:
  // A split group has machines with the ranks {0, 2}, {1}, {3, 5}, {4} and so on. This checks that
  // a machine's ranks need not be consecutive.
  NetworkLocation location() const override {
    NetworkLocation where = ForwardingRendezvous::location();
    if (is_split_) where.machine = absl::StrCat(rank() / 3, rank() % 3 == 1 ? "b" : "a");
    where.is_insecure = false;  // So the sockets between those machines are encrypted.
    return where;
  }

  bool is_split_ = false;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_BACKENDS_SUBJECT_H_
