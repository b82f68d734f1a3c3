// The credentials that let a process take part in a job.
//
// The token itself is never sent. A gRPC call carries a nonce and the HMAC-SHA256 of that and the
// request, and its reply carries the same of the reply. So each side knows that the other holds the
// token, and that nobody has changed the message. Only TLS hides the message.

#ifndef LOCKSTEP_CORE_CLUSTER_ACCESS_H_
#define LOCKSTEP_CORE_CLUSTER_ACCESS_H_

#include <string>
#include <string_view>

namespace lockstep {

struct Access {
  std::string token;  // If empty, anyone may take part.

  // These are for TLS, in PEM. The coordinator needs the first two, and its callers the third.
  std::string certificate;
  std::string key;
  std::string authority;
};

std::string FreshToken();

// Returns the HMAC-SHA256 of `message`, as raw bytes.
std::string SignWith(std::string_view token, std::string_view message);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ACCESS_H_
