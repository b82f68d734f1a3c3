// A library for LD_PRELOAD. When the file "flip-a-bit" appears, one process removes it and flips a
// bit of the next TLS record that it sends to a peer. The variable FLIPPED_BYTE says in which byte.

#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <string_view>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t send(int socket, const void* data, size_t size, int flags) {
  std::string_view bytes(static_cast<const char*>(data), size);
  std::string flipped;
  if (bytes.starts_with("\x17\x03\x03") && unlink("flip-a-bit") == 0) {
    flipped = bytes;
    flipped.at(std::stoul(std::getenv("FLIPPED_BYTE"))) ^= 0x10;
    bytes = flipped;
  }
  return sendto(socket, bytes.data(), size, flags, nullptr, 0);
}
