#include "backends/host/peer_socket.h"

#include <openssl/err.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cerrno>
#include <span>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "core/cluster/access.h"

namespace lockstep::host {
namespace {

// A record holds at most 16 KiB, so several go through each system call.
constexpr size_t kBatchBytes = 128 << 10;
constexpr size_t kBatchRoom = kBatchBytes + 4096;            // With the records' headers and tags.
constexpr size_t kRecordOverhead = 1 + EVP_GCM_TLS_TAG_LEN;  // The content type and the tag.
// TLS allows one AES-GCM key about 2^24 records, and OpenSSL leaves it to the sender to change
// keys.
constexpr size_t kBatchesForEachKey = 1 << 16;
constexpr size_t kKeyUpdateBytes = 5;

}  // namespace

// OpenSSL reads from the socket itself. It writes to `outbox`, which SendEncrypted empties.
struct PeerSocket::Tls {
  std::unique_ptr<BIO, decltype(&BIO_free)> outbox{nullptr, BIO_free};
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl{nullptr, SSL_free};
  SocketKey key{};
  int caller = -1;
  size_t batches = 0;
  size_t uncounted = 0;     // The bytes of plain text whose records are in the outbox.
  size_t record_bytes = 0;  // What the header of the latest incoming record says.

  static Tls& Of(SSL* ssl) { return *static_cast<Tls*>(SSL_get_app_data(ssl)); }

  // The key's identity is the caller's rank.
  static unsigned OfferKey(SSL* ssl, const char*, char* identity, unsigned room, unsigned char* key,
                           unsigned) {
    absl::SNPrintF(identity, room, "%d", Of(ssl).caller);
    return std::ranges::copy(Of(ssl).key, key).out - key;
  }

  static unsigned FindKey(SSL* ssl, const char* identity, unsigned char* key, unsigned) {
    if (!absl::SimpleAtoi(identity, &Of(ssl).caller)) return 0;
    return std::ranges::copy(Of(ssl).key, key).out - key;
  }

  static void NoteHeader(int is_outgoing, int, int type, const void* data, size_t, SSL* ssl,
                         void*) {
    const auto* header = static_cast<const unsigned char*>(data);
    if (is_outgoing == 0 && type == SSL3_RT_HEADER)
      Of(ssl).record_bytes = size_t{header[3]} << 8 | header[4];
  }

  static SSL_CTX* NewContext() {
    StartOpenSsl();
    SSL_CTX* context = SSL_CTX_new(TLS_method());
    CHECK(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
          SSL_CTX_set1_groups_list(context, "X25519") == 1);
    SSL_CTX_set_psk_client_callback(context, OfferKey);
    SSL_CTX_set_psk_server_callback(context, FindKey);
    SSL_CTX_set_msg_callback(context, NoteHeader);
    // Nothing follows the handshake, so that the ends can go on without TLS.
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    // The mesh knows how many bytes are due, and so notices a stream that is cut short.
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_default_read_buffer_len(context, kBatchRoom);
    return context;
  }
};

SocketKey FreshSocketKey() {
  StartOpenSsl();
  SocketKey key;
  CHECK_EQ(RAND_priv_bytes(key.data(), key.size()), 1);
  return key;
}

PeerSocket::PeerSocket() = default;
PeerSocket::PeerSocket(PeerSocket&& other) noexcept = default;
PeerSocket& PeerSocket::operator=(PeerSocket&& other) noexcept = default;
PeerSocket::~PeerSocket() = default;

PeerSocket::PeerSocket(Fd socket, const SocketKey& key, std::optional<int> caller)
    : socket_(std::move(socket)), tls_(std::make_unique<Tls>()) {
  static SSL_CTX* const kContext = Tls::NewContext();
  SSL* ssl = SSL_new(kContext);
  BIO* input = BIO_new_socket(socket_.get(), BIO_NOCLOSE);
  BIO* output = nullptr;
  BIO* outbox = nullptr;
  CHECK(ssl != nullptr && input != nullptr &&
        BIO_new_bio_pair(&output, kBatchRoom, &outbox, 1) == 1);
  tls_->ssl.reset(ssl);
  tls_->outbox.reset(outbox);
  tls_->key = key;
  tls_->caller = caller.value_or(-1);
  SSL_set_bio(ssl, input, output);
  SSL_set_app_data(ssl, tls_.get());
  // Neither end has a certificate and the caller trusts none, so only the key gets a peer through.
  if (caller) SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
  caller ? SSL_set_connect_state(ssl) : SSL_set_accept_state(ssl);
}

PeerSocket::Handshake PeerSocket::ContinueHandshake() {
  ERR_clear_error();
  const int error = SSL_get_error(tls_->ssl.get(), SSL_do_handshake(tls_->ssl.get()));
  if (error != SSL_ERROR_NONE && error != SSL_ERROR_WANT_READ) return Handshake::kFailed;
  if (!SendEncrypted()) return errno == EAGAIN ? Handshake::kUnderWay : Handshake::kFailed;
  return error == SSL_ERROR_NONE ? Handshake::kDone : Handshake::kUnderWay;
}

int PeerSocket::caller() const { return tls_->caller; }

void PeerSocket::Begin(bool encrypts) {
  if (encrypts) {
    SSL_set_read_ahead(tls_->ssl.get(), 1);
    tls_->record_bytes = 0;
  } else {
    tls_.reset();
  }
}

// Returns whether the outbox is empty. If it is not, errno says why.
bool PeerSocket::SendEncrypted() {
  char* data = nullptr;
  for (int ready = 0; (ready = BIO_nread0(tls_->outbox.get(), &data)) > 0;) {
    const ssize_t sent = send(get(), data, ready, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return false;
    BIO_nread(tls_->outbox.get(), &data, static_cast<int>(sent));
  }
  return true;
}

// Bytes count as sent only once their records have left the outbox, so nothing stays behind there
// when a transfer has ended.
ssize_t PeerSocket::Send(const msghdr& message) {
  if (!tls_) return sendmsg(get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  size_t counted = 0;
  while (SendEncrypted()) {
    counted += std::exchange(tls_->uncounted, 0);
    size_t to_skip = counted;
    for (const iovec& buffer : std::span(message.msg_iov, message.msg_iovlen)) {
      const size_t skipped = std::min(to_skip, buffer.iov_len);
      const size_t bytes = std::min(buffer.iov_len - skipped, kBatchBytes - tls_->uncounted);
      to_skip -= skipped;
      if (bytes == 0) continue;
      if (SSL_write(tls_->ssl.get(), static_cast<char*>(buffer.iov_base) + skipped,
                    static_cast<int>(bytes)) <= 0) {
        errno = EPIPE;
        return -1;
      }
      tls_->uncounted += bytes;
    }
    if (tls_->uncounted == 0) return static_cast<ssize_t>(counted);
    if (++tls_->batches % kBatchesForEachKey == 0)
      CHECK_EQ(SSL_key_update(tls_->ssl.get(), SSL_KEY_UPDATE_NOT_REQUESTED), 1);
  }
  return counted > 0 ? static_cast<ssize_t>(counted) : -1;
}

ssize_t PeerSocket::Receive(msghdr& message) {
  if (!tls_) return recvmsg(get(), &message, MSG_DONTWAIT);
  ERR_clear_error();
  ssize_t received = 0;
  for (const iovec& buffer : std::span(message.msg_iov, message.msg_iovlen)) {
    for (size_t filled = 0, bytes = 0; filled < buffer.iov_len; filled += bytes) {
      const size_t room = buffer.iov_len - filled;
      if (SSL_read_ex(tls_->ssl.get(), static_cast<char*>(buffer.iov_base) + filled, room,
                      &bytes) == 1) {
        received += static_cast<ssize_t>(bytes);
        tls_->record_bytes = 0;
        continue;
      }
      // No record spans two buffers. One that says so has a damaged length, and waiting for the
      // rest of it might never end.
      const int error = SSL_get_error(tls_->ssl.get(), 0);
      is_damaged_ |= error == SSL_ERROR_SSL ||
                     tls_->record_bytes > std::max(room, kKeyUpdateBytes) + kRecordOverhead;
      errno = is_damaged_ || error == SSL_ERROR_WANT_READ ? EAGAIN : ECONNRESET;
      return received > 0 ? received : -1;
    }
  }
  return received;
}

}  // namespace lockstep::host
