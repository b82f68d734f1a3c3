#ifndef LOCKSTEP_COMM_STORE_RENDEZVOUS_H_
#define LOCKSTEP_COMM_STORE_RENDEZVOUS_H_

#include <functional>
#include <optional>

#include "core/collective/rendezvous.h"

namespace lockstep::comm {

// The ranks' first meeting, through a store that the caller's framework provides. With a token,
// the store sees only encrypted values, and only ranks with that token get in.
class StoreRendezvous : public Rendezvous {
 public:
  // Publishes this rank's text, which has no spaces, and gives every rank's in rank order. It has a
  // deadline of its own.
  using Share = std::function<absl::StatusOr<std::vector<std::string>>(const std::string& text)>;

  // `token` is as the user gave it, or empty.
  StoreRendezvous(int rank, int size, NetworkLocation location, std::string_view token, Share share,
                  std::function<absl::Status()> health);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override;
  absl::Status health() const override { return health_(); }
  NetworkLocation location() const override { return location_; }

 private:
  const int rank_;
  const int size_;
  const NetworkLocation location_;
  const std::string token_;
  const Share share_;
  const std::function<absl::Status()> health_;
};

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_STORE_RENDEZVOUS_H_
