#include "core/cluster/access.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509.h>

#include <array>
#include <memory>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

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

SecretBytes Sha256(std::string_view text) {
  SecretBytes digest;
  CHECK_EQ(EVP_Digest(text.data(), text.size(), digest.data(), nullptr, EVP_sha256(), nullptr), 1);
  return digest;
}

// An encrypted message is a nonce, a tag and the text.
constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;
constexpr int kTextOffset = kNonceBytes + kTagBytes;

// Encrypts or decrypts a message in place. Returns false if its tag is wrong.
bool ApplyCipher(std::string_view token, std::string_view purpose, bool encrypts,
                 std::string& message) {
  const SecretBytes key = Sha256(absl::StrCat(token, "\n", purpose));
  auto* const nonce = reinterpret_cast<unsigned char*>(message.data());
  unsigned char* const text = nonce + kTextOffset;
  const OpenSslPointer<EVP_CIPHER_CTX, EVP_CIPHER_CTX_free> cipher(EVP_CIPHER_CTX_new());
  const auto pass_tag = [&](int direction) {
    CHECK_EQ(EVP_CIPHER_CTX_ctrl(cipher.get(), direction, kTagBytes, nonce + kNonceBytes), 1);
  };
  int bytes = static_cast<int>(message.size()) - kTextOffset;
  CHECK(cipher != nullptr &&
        EVP_CipherInit(cipher.get(), EVP_aes_256_gcm(), key.data(), nonce, encrypts ? 1 : 0) == 1 &&
        EVP_CipherUpdate(cipher.get(), text, &bytes, text, bytes) == 1);
  if (!encrypts) pass_tag(EVP_CTRL_GCM_SET_TAG);
  const bool is_whole = EVP_CipherFinal_ex(cipher.get(), text, &bytes) == 1;
  if (encrypts) pass_tag(EVP_CTRL_GCM_GET_TAG);
  return is_whole;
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
  const SecretBytes seed = Sha256(token);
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

std::string Encrypt(std::string_view token, std::string_view purpose, std::string_view text) {
  StartOpenSsl();
  std::string message = absl::StrCat(std::string(kTextOffset, '\0'), text);
  CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(message.data()), kNonceBytes), 1);
  CHECK(ApplyCipher(token, purpose, /*encrypts=*/true, message));
  return message;
}

std::optional<std::string> Decrypt(std::string_view token, std::string_view purpose,
                                   std::string_view message) {
  StartOpenSsl();
  std::string opened(message);
  if (opened.size() < kTextOffset || !ApplyCipher(token, purpose, /*encrypts=*/false, opened))
    return std::nullopt;
  return opened.substr(kTextOffset);
}

}  // namespace lockstep
