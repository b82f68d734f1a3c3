// How the ranks of NCCL's double reach each other: through a file that all of them map.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_WORLD_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_WORLD_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace lockstep::doubles {

// An endless sequence of bytes from one rank to another.
struct Channel {
  // Write and Read move as many as they can of the bytes that belong at `position`, and return the
  // count. That is 0 until all bytes before `position` have been moved.
  size_t Write(uint64_t position, const char* data, size_t bytes);
  size_t Read(uint64_t position, char* data, size_t bytes);

  std::atomic<uint64_t> written, read;
  std::array<char, 1 << 20> ring;
};

// One rank's view of the shared file.
class World {
 public:
  static constexpr int kMaxRanks = 16;

  static std::string NewName();

  // Joins without waiting for the other ranks. The file is deleted once all have joined, or one has
  // left.
  World(const std::string& name, int size, int rank, int gpu);
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  bool IsComplete() const;

  // Whether two ranks have the same NCCL_HOSTID and GPU. All must have joined.
  bool HasDuplicateGpu() const;

  void Leave();

  // Whether a rank that joined has left, or its process has died.
  bool IsGone(int rank) const;

  Channel& Between(int from, int to) const;

 private:
  struct Shared;

  const std::string path_;
  const int size_, rank_;
  Shared* shared_;
};

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_WORLD_H_
