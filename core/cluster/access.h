// The credentials that let a process take part in a job.
//
// The token itself is never sent. Everyone who holds it derives the same key and self-signed
// certificate, which both ends of a TLS connection to the coordinator present and require. Over
// those connections, ranks pass each other the keys of their own sockets.

#ifndef LOCKSTEP_CORE_CLUSTER_ACCESS_H_
#define LOCKSTEP_CORE_CLUSTER_ACCESS_H_

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

struct Access {
  // A result of FreshToken or StretchToken. If it is empty, anyone may take part, and the job's
  // traffic is not encrypted.
  std::string token;

  // These are optional, and in PEM. With the first two, the coordinator presents the user's own
  // certificate in place of the token's. Its callers then need the third.
  std::string certificate;
  std::string key;
  std::string authority;

  std::string token_source;  // For messages, as in "LOCKSTEP_TOKEN".
};

// A key and its certificate, in PEM.
struct TlsIdentity {
  static constexpr const char* kName = "lockstep-job";  // The certificate's subject.

  std::string key;
  std::string certificate;
};

// Call this before any other use of OpenSSL. It keeps OpenSSL alive while the process exits, when
// other threads may still be using it.
void StartOpenSsl();

std::string FreshToken();

// Passes a token that a person may have chosen through scrypt, which takes about 50 ms. Anyone who
// connects sees the certificate, and could otherwise test guesses against it quickly.
std::string StretchToken(std::string_view token);

// The certificate is valid at all times, so the machines' clocks do not matter.
TlsIdentity IdentityOf(std::string_view token);

// Encrypts and signs text for the holders of a token, with AES-GCM. Decrypt gives nothing unless
// the token and the purpose are the same, and the message is whole.
std::string Encrypt(std::string_view token, std::string_view purpose, std::string_view text);
std::optional<std::string> Decrypt(std::string_view token, std::string_view purpose,
                                   std::string_view message);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ACCESS_H_
