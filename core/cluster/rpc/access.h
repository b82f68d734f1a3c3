// Who may take part in a job.
//
// The token itself is never sent. A gRPC call carries a nonce and the HMAC-SHA256 of that and the
// request, and its reply carries the same of the reply. So each side knows that the other holds the
// token, and that nobody has changed the message. Only TLS hides it.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_ACCESS_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_ACCESS_H_

#include <string>
#include <string_view>

namespace lockstep {

struct Access {
  std::string token;  // Empty: open to all.

  // For TLS, in PEM. The first two are the coordinator's; its callers need the third.
  std::string certificate;
  std::string key;
  std::string authority;
};

std::string FreshToken();

std::string SignWith(std::string_view token, std::string_view message);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_ACCESS_H_
