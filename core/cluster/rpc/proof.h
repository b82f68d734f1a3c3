// How a call carries the proof of access.h. Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_PROOF_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_PROOF_H_

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/string_ref.h>
#include <openssl/crypto.h>

#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/cluster/rpc/access.h"

namespace lockstep {

inline constexpr const char* kNonceKey = "lockstep-nonce";
inline constexpr const char* kProofKey = "lockstep-proof-bin";

inline std::string Prove(std::string_view token, std::string_view nonce,
                         const google::protobuf::MessageLite& message) {
  return SignWith(token, absl::StrCat(message.GetTypeName(), " ", nonce.size(), " ", nonce,
                                      message.SerializeAsString()));
}

// In a time that tells nothing of where they differ.
inline bool IsSameProof(std::string_view given, std::string_view right) {
  return given.size() == right.size() &&
         CRYPTO_memcmp(given.data(), right.data(), right.size()) == 0;
}

inline std::string ValueOf(const std::multimap<grpc::string_ref, grpc::string_ref>& metadata,
                           const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : std::string(found->second.begin(), found->second.end());
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_PROOF_H_
