#include "core/cluster/access.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509.h>

#include <array>
#include <memory>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace lockstep {
namespace {

using SecretBytes = std::array<unsigned char, 32>;

template <typename T, auto Free>
using OpenSslPointer = std::unique_ptr<T, decltype([](T* pointer) { Free(pointer); })>;

const unsigned char* Unsigned(const char* text) {
  return reinterpret_cast<const unsigned char*>(text);
}

std::string InHex(const SecretBytes& secret) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(secret.data()), secret.size()});
}

// Returns what `write` writes to a BIO.
template <typename Write>
std::string WrittenBy(Write write) {
  const OpenSslPointer<BIO, BIO_free> text(BIO_new(BIO_s_mem()));
  CHECK(text != nullptr && write(text.get()) == 1);
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(text.get(), &data));
  return {data, size};
}

}  // namespace

void StartOpenSsl() { CHECK_EQ(OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr), 1); }

std::string FreshToken() {
  StartOpenSsl();
  SecretBytes secret;
  CHECK_EQ(RAND_priv_bytes(secret.data(), secret.size()), 1);
  return InHex(secret);
}

std::string StretchToken(std::string_view token) {
  StartOpenSsl();
  // The machines share nothing but the token, so the salt is fixed. These costs take 16 MiB.
  const std::string salt = "lockstep job token";
  SecretBytes secret;
  CHECK_EQ(
      EVP_PBE_scrypt(token.data(), token.size(), Unsigned(salt.c_str()), salt.size(),
                     /*N=*/1 << 14, /*r=*/8, /*p=*/1, /*maxmem=*/0, secret.data(), secret.size()),
      1);
  return InHex(secret);
}

// Any 32 bytes are an Ed25519 key, and its signatures are deterministic, so every holder of the
// token makes the same certificate.
TlsIdentity IdentityOf(std::string_view token) {
  StartOpenSsl();
  SecretBytes seed;
  CHECK_EQ(EVP_Digest(token.data(), token.size(), seed.data(), nullptr, EVP_sha256(), nullptr), 1);
  const OpenSslPointer<EVP_PKEY, EVP_PKEY_free> key(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()));
  const OpenSslPointer<X509, X509_free> owner(X509_new());
  X509* certificate = owner.get();
  CHECK(key != nullptr && certificate != nullptr);
  X509_NAME* name = X509_get_subject_name(certificate);
  CHECK(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, Unsigned(TlsIdentity::kName), -1, -1,
                                   0) == 1 &&
        X509_set_issuer_name(certificate, name) == 1 &&
        ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
        ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19500101000000Z") == 1 &&
        ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
        X509_set_pubkey(certificate, key.get()) == 1 &&
        X509_sign(certificate, key.get(), nullptr) > 0);
  return {WrittenBy([&](BIO* text) {
            return PEM_write_bio_PrivateKey(text, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          }),
          WrittenBy([&](BIO* text) { return PEM_write_bio_X509(text, certificate); })};
}

}  // namespace lockstep
