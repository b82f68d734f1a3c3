#include "backends/host/peer_socket.h"

#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "core/cluster/access.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using host::PeerSocket;

std::pair<Fd, Fd> ConnectedPair() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), 0);
  return {Fd(ends[0]), Fd(ends[1])};
}

struct EncryptedPair {
  EncryptedPair() {
    auto [one, other] = ConnectedPair();
    const host::SocketKey key = host::FreshSocketKey();
    sender = PeerSocket(std::move(one), key, 5);
    receiver = PeerSocket(std::move(other), key, std::nullopt);
    sender.ContinueHandshake();
    receiver.ContinueHandshake();
    for (PeerSocket* end : {&sender, &receiver}) {
      EXPECT_EQ(end->ContinueHandshake(), PeerSocket::Handshake::kDone);
      end->Begin(/*encrypts=*/true);
    }
  }

  // Both move `bytes` from `offset` on.
  ssize_t Send(std::string& bytes, size_t offset = 0) {
    iovec rest = {bytes.data() + offset, bytes.size() - offset};
    return sender.Send({.msg_iov = &rest, .msg_iovlen = 1});
  }
  ssize_t Receive(std::string& bytes, size_t offset = 0) {
    iovec rest = {bytes.data() + offset, bytes.size() - offset};
    msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
    return receiver.Receive(message);
  }

  PeerSocket sender;
  PeerSocket receiver;
};

TEST(PeerSocket, WhatCountsAsSentArrivesWithNoFurtherCallToSend) {
  EncryptedPair pair;
  EXPECT_EQ(pair.receiver.caller(), 5);
  const int small = 5000;
  setsockopt(pair.sender.get(), SOL_SOCKET, SO_SNDBUF, &small, sizeof(small));
  std::string sent(300'001, '\0');
  std::ranges::generate(sent, SeededRandom());
  std::string received(sent.size(), '\0');
  for (size_t out = 0, in = 0; out < sent.size();) {
    out += std::max<ssize_t>(pair.Send(sent, out), 0);
    in += std::max<ssize_t>(pair.Receive(received, in), 0);
    ASSERT_GE(in, out);
    ASSERT_FALSE(pair.receiver.is_damaged());
  }
  EXPECT_TRUE(received == sent);
}

TEST(PeerSocket, TheKeyChangesOnALongConnection) {
  EncryptedPair pair;
  std::string byte = "x";
  int updates = 0;
  for (int i = 0; i < 70'000; ++i) {
    ASSERT_EQ(pair.Send(byte), 1);
    int on_the_wire = 0;
    ioctl(pair.receiver.get(), FIONREAD, &on_the_wire);
    updates += on_the_wire > 5 + 1 + 17 ? 1 : 0;
    ASSERT_EQ(pair.Receive(byte), 1);
  }
  EXPECT_EQ(updates, 1);
}

// A longer length in the header must not leave the receiver waiting for bytes that never come.
TEST(PeerSocket, EveryFlippedBitOfARecordIsDamage) {
  std::string text = "weights";
  for (size_t bit = 0; bit < 8 * (5 + text.size() + 17); ++bit) {
    EncryptedPair pair;
    ASSERT_EQ(pair.Send(text), text.size());
    std::string record(5 + text.size() + 17, '\0');
    ASSERT_EQ(read(pair.receiver.get(), record.data(), record.size()), record.size());
    record[bit / 8] = static_cast<char>(record[bit / 8] ^ 1 << bit % 8);
    ASSERT_EQ(write(pair.sender.get(), record.data(), record.size()), record.size());
    std::string received = text;
    EXPECT_EQ(pair.Receive(received), -1) << bit;
    EXPECT_TRUE(pair.receiver.is_damaged()) << bit;
  }
}

TEST(PeerSocket, APeerThatGoesInTheMiddleOfARecordIsNoDamageAndRaisesNoSignal) {
  EncryptedPair pair;
  std::string text = "weights";
  ASSERT_EQ(write(pair.sender.get(), "\x17\x03\x03\x00\x18...", 8), 8);
  shutdown(pair.sender.get(), SHUT_RDWR);
  EXPECT_EQ(pair.Receive(text), -1);
  EXPECT_EQ(errno, ECONNRESET);
  EXPECT_FALSE(pair.receiver.is_damaged());
  EXPECT_EQ(pair.Send(text), -1);
  EXPECT_EQ(errno, EPIPE);
}

TEST(PeerSocket, ACertificateDoesNotStandInForTheKey) {
  const TlsIdentity identity = IdentityOf("any");
  const std::string pem = identity.certificate + identity.key;
  const std::shared_ptr<BIO> text(BIO_new_mem_buf(pem.c_str(), -1), BIO_free);
  const std::shared_ptr<X509> certificate(PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr),
                                          X509_free);
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(text.get(), nullptr, nullptr, nullptr), EVP_PKEY_free);
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  const std::shared_ptr<SSL> server(SSL_new(context.get()), SSL_free);
  ASSERT_EQ(SSL_use_cert_and_key(server.get(), certificate.get(), key.get(), nullptr, 1), 1);

  auto [one, other] = ConnectedPair();
  SSL_set_fd(server.get(), other.get());
  PeerSocket caller(std::move(one), host::FreshSocketKey(), 1);
  caller.ContinueHandshake();
  ASSERT_EQ(SSL_get_error(server.get(), SSL_accept(server.get())), SSL_ERROR_WANT_READ);
  EXPECT_EQ(caller.ContinueHandshake(), PeerSocket::Handshake::kFailed);
}

}  // namespace
}  // namespace lockstep::test
