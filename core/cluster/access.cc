#include "core/cluster/access.h"

#include <openssl/hmac.h>

#include <array>

#include "absl/log/check.h"
#include "core/base/hash.h"
#include "core/base/random.h"

namespace lockstep {

std::string FreshToken() { return FormatHash(FreshNonce()) + FormatHash(FreshNonce()); }

std::string SignWith(std::string_view token, std::string_view message) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int size = 0;
  CHECK(HMAC(EVP_sha256(), token.empty() ? "" : token.data(), static_cast<int>(token.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
             &size) != nullptr);
  return {digest.begin(), digest.begin() + size};
}

}  // namespace lockstep
