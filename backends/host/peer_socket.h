// A connection between two ranks, under OpenSSL's TLS 1.3 with a pre-shared key.

#ifndef LOCKSTEP_BACKENDS_HOST_PEER_SOCKET_H_
#define LOCKSTEP_BACKENDS_HOST_PEER_SOCKET_H_

#include <sys/socket.h>

#include <array>
#include <memory>
#include <optional>

#include "core/base/file.h"

namespace lockstep::host {

using SocketKey = std::array<unsigned char, 32>;
SocketKey FreshSocketKey();

// No call blocks, and none raises SIGPIPE. Other threads may use only the descriptor.
class PeerSocket {
 public:
  enum class Handshake { kUnderWay, kDone, kFailed };

  PeerSocket();
  // `socket` is connected and does not block. The end that called gives its own rank, and the end
  // that accepted gives none.
  PeerSocket(Fd socket, const SocketKey& key, std::optional<int> caller);
  PeerSocket(PeerSocket&& other) noexcept;
  PeerSocket& operator=(PeerSocket&& other) noexcept;
  ~PeerSocket();

  int get() const { return socket_.get(); }
  bool valid() const { return socket_.valid(); }

  // Call this whenever the socket is readable. kDone means that both ends hold the key.
  Handshake ContinueHandshake();
  // The rank that the calling end gave. It is known once the handshake is done.
  int caller() const;
  // After the handshake, both ends make the same choice. Without encryption the socket is a plain
  // one from here on.
  void Begin(bool encrypts);

  // These work like sendmsg and recvmsg, with two conditions. Send must be offered the bytes that
  // it has not counted again, unchanged. Both ends must divide the bytes into the same buffers.
  //
  // Receive stops short only when nothing is left to decrypt, so it is then safe to poll.
  ssize_t Send(const msghdr& message);
  ssize_t Receive(msghdr& message);

  // True once bytes have arrived that TLS rejects. Receive then gives nothing more.
  bool is_damaged() const { return is_damaged_; }

 private:
  struct Tls;

  bool SendEncrypted();

  Fd socket_;
  std::unique_ptr<Tls> tls_;
  bool is_damaged_ = false;
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_PEER_SOCKET_H_
