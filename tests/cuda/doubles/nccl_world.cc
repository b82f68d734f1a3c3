#include "tests/cuda/doubles/nccl_world.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <set>
#include <utility>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {
namespace {

std::string Variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// This reads /proc, because kill(pid, 0) also succeeds on a zombie.
bool IsDead(pid_t pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  const size_t name_end = line.rfind(") ");
  return name_end == std::string::npos || line[name_end + 2] == 'Z' || line[name_end + 2] == 'X';
}

}  // namespace

size_t Channel::Write(uint64_t position, const char* data, size_t bytes) {
  if (position != written) return 0;
  const size_t offset = position % ring.size();
  bytes = std::min({bytes, ring.size() - offset, ring.size() - (position - read)});
  std::memcpy(&ring[offset], data, bytes);
  written += bytes;
  return bytes;
}

size_t Channel::Read(uint64_t position, char* data, size_t bytes) {
  if (position != read) return 0;
  const size_t offset = position % ring.size();
  bytes = std::min({bytes, ring.size() - offset, written - position});
  std::memcpy(data, &ring[offset], bytes);
  read += bytes;
  return bytes;
}

// The shared state starts as the zeros of a sparse file.
struct World::Shared {
  struct Member {
    std::atomic<pid_t> pid;
    std::atomic<bool> has_left;
    size_t host;
    int gpu;
  };

  std::atomic<int> size, joined;
  std::array<Member, kMaxRanks> members;
  std::array<std::array<Channel, kMaxRanks>, kMaxRanks> channels;
};

std::string World::NewName() {
  return "nccl-" + std::to_string(getpid()) + "-" + std::to_string(std::random_device()());
}

// The directory is no part of the name, since it may be longer than a unique id.
World::World(const std::string& name, int size, int rank, int gpu)
    : path_(Variable("TEST_TMPDIR", "/tmp") + "/" + name), size_(size), rank_(rank) {
  if (size > kMaxRanks) Breach("the double of NCCL cannot hold so many ranks");
  const int file = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) Breach("the double cannot make " + path_);
  void* data = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) Breach("the double cannot map " + path_);
  close(file);
  posix_madvise(data, sizeof(Shared), POSIX_MADV_RANDOM);  // Reading ahead would fill in the holes.
  shared_ = static_cast<Shared*>(data);

  const int other_size = shared_->size.exchange(size);
  if (other_size != 0 && other_size != size) Breach("ranks differ on the size of a communicator");
  Shared::Member& self = shared_->members[rank];
  if (self.pid.exchange(getpid()) != 0) Breach("a rank joins a communicator twice");
  self.host = std::hash<std::string>()(Variable("NCCL_HOSTID", ""));
  self.gpu = gpu;
  if (++shared_->joined == size) unlink(path_.c_str());
}

World::~World() { munmap(shared_, sizeof(Shared)); }

bool World::IsComplete() const { return shared_->joined == size_; }

bool World::HasDuplicateGpu() const {
  std::set<std::pair<size_t, int>> seen;
  for (int rank = 0; rank < size_; ++rank) {
    if (!seen.emplace(shared_->members[rank].host, shared_->members[rank].gpu).second) return true;
  }
  return false;
}

void World::Leave() {
  shared_->members[rank_].has_left = true;
  if (!IsComplete()) unlink(path_.c_str());
}

bool World::IsGone(int rank) const {
  const Shared::Member& member = shared_->members[rank];
  return member.has_left ||
         (member.pid != 0 && member.pid != shared_->members[rank_].pid && IsDead(member.pid));
}

Channel& World::Between(int from, int to) const { return shared_->channels[from][to]; }

}  // namespace lockstep::doubles
