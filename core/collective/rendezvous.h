#ifndef LOCKSTEP_CORE_COLLECTIVE_RENDEZVOUS_H_
#define LOCKSTEP_CORE_COLLECTIVE_RENDEZVOUS_H_

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/time/time.h"
#include "core/base/status.h"

namespace lockstep {

// How long ranks wait for a live peer to finish setting up. Dead ones are noticed much sooner.
inline constexpr absl::Duration kSetupTimeout = absl::Minutes(10);

// Where a rank is in the network.
struct NetworkLocation {
  std::string machine;  // An id that is equal for ranks that can share memory.
  // The IP addresses of the two ends of this rank's connection to the coordinator.
  std::string coordinator = "127.0.0.1";
  std::string own = "127.0.0.1";
  // True if peers on other machines may connect, even if `own` is a loopback address.
  bool has_remote_peers = false;
  bool is_insecure = false;  // True if the job has no token, and so encrypts nothing.
  // A path to a peer that answers nothing for this long is cut.
  absl::Duration path_timeout = absl::Seconds(10);
};

// The slow, separate channel by which ranks find each other and compare verdicts. Only the job's
// ranks can read it, unless the job is insecure, so it may carry keys.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // A barrier at which each rank contributes a small value and gets all the values, in rank order.
  // It fails on all ranks if they pass different names, if one is lost, or at the timeout.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name,
                                                            std::string_view value,
                                                            absl::Duration timeout) = 0;

  // Returns an error once the group is known to have failed. It is thread-safe, and never blocks.
  virtual absl::Status health() const = 0;

  virtual NetworkLocation location() const = 0;
};

// Rendezvous::Exchange for a plain struct or number.
template <typename T>
absl::StatusOr<std::vector<T>> ExchangeValues(Rendezvous& rendezvous, std::string_view name,
                                              const T& own,
                                              absl::Duration timeout = kSetupTimeout) {
  static_assert(std::is_trivially_copyable_v<T>);
  LS_TRY_ASSIGN(
      const std::vector<std::string> encoded,
      rendezvous.Exchange(name, {reinterpret_cast<const char*>(&own), sizeof(T)}, timeout));
  std::vector<T> values(encoded.size());
  for (size_t i = 0; i < values.size(); ++i)
    encoded[i].copy(reinterpret_cast<char*>(&values[i]), sizeof(T));
  return values;
}

// Whether an error only says that a peer or the group is gone, so that the next group can go on.
inline bool IsLossOfGroup(const absl::Status& error) {
  return absl::IsUnavailable(error) || absl::IsAborted(error);
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_RENDEZVOUS_H_
