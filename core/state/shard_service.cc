#include "core/state/shard_service.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace lockstep {

size_t ShardService::Request::ReplyBytes() const {
  return wish == Wish::kWrite || wish == Wish::kCheck ? sizeof(Reply) : bytes;
}

ShardService::ShardService(SnapshotMemory memory, const ShardChecksums& own, ShardMap map,
                           const ShardOwners& holders, std::vector<uint64_t> memories,
                           Communicator* peers, WriteShard write)
    : memory_(std::move(memory)),
      own_(own),
      map_(std::move(map)),
      memories_(std::move(memories)),
      peers_(peers),
      write_(std::move(write)) {
  std::vector<int> loads(memories_.size());
  for (const std::vector<int>& ranks : holders) {
    servers_.push_back(std::ranges::min(
        ranks, {}, [&](int r) { return std::pair(memories_[r] != memory_.id(), loads[r]); }));
    ++loads[servers_.back()];
  }
}

ArenaSource ShardService::arena() { return std::bind_front(&ShardService::Read, this); }

absl::StatusOr<std::string_view> ShardService::Read(size_t offset, size_t bytes,
                                                    std::string& buffer) {
  if (offset < memory_.arena().size())
    return std::string_view(memory_.arena().data() + offset, bytes);
  buffer.clear();
  for (const ShardMap::Extent& part : map_.Cut(offset, bytes)) {
    const int server = servers_[part.shard];
    if (memories_[server] == memory_.id()) {
      const std::string_view local(memory_.PlaceOf(map_, part.shard).data() + part.in_shard,
                                   part.bytes);
      if (part.bytes == bytes) return local;
      buffer += local;
      continue;
    }
    std::vector<Request> requests(memories_.size());
    requests[server] = {Wish::kRead, part.shard, part.in_shard, part.bytes};
    LS_TRY(Round(requests).status());
    buffer += replies_;
  }
  return buffer;
}

absl::StatusOr<std::vector<std::optional<WrittenFile>>> ShardService::HaveWritten(
    const std::string& draft) {
  Request request = {Wish::kWrite};
  CHECK_LT(draft.size(), request.draft.size());
  std::ranges::copy(draft, request.draft.begin());
  LS_TRY_ASSIGN(const std::vector<Reply> replies, AskForEachShard(request));
  std::vector<std::optional<WrittenFile>> files(replies.size());
  for (size_t shard = 0; shard < files.size(); ++shard) {
    if (replies[shard].is_ok) files[shard] = replies[shard].file;
  }
  return files;
}

absl::Status ShardService::Check() {
  LS_TRY_ASSIGN(const std::vector<Reply> replies, AskForEachShard({Wish::kCheck}));
  const auto damaged = std::ranges::find(replies, 0, &Reply::is_ok);
  if (damaged == replies.end()) return absl::OkStatus();
  return DamageFault("a snapshot", servers_[damaged - replies.begin()]);
}

absl::Status ShardService::Yield() {
  return Round(std::vector<Request>(memories_.size())).status();
}

absl::Status ShardService::ServeUntilAllAreDone() {
  for (bool goes_on = true; goes_on;) {
    LS_TRY_ASSIGN(goes_on, Round(std::vector<Request>(memories_.size(), {Wish::kDone})));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ShardService::Reply>> ShardService::AskForEachShard(Request request) {
  std::vector<Reply> replies(map_.count());
  std::vector<int> left(map_.count());
  std::iota(left.begin(), left.end(), 0);
  while (!left.empty()) {
    std::vector<Request> requests(memories_.size());
    for (const int shard : std::exchange(left, {})) {
      request.shard = shard;
      if (requests[servers_[shard]].wish == Wish::kNothing) {
        requests[servers_[shard]] = request;
      } else {
        left.push_back(shard);
      }
    }
    LS_TRY(Round(requests).status());
    for (const char* next = replies_.data(); const Request& asked : requests) {
      if (asked.wish != Wish::kNothing)
        std::memcpy(&replies[asked.shard], std::exchange(next, next + sizeof(Reply)),
                    sizeof(Reply));
    }
  }
  return replies;
}

absl::StatusOr<bool> ShardService::Round(const std::vector<Request>& requests) {
  std::vector<Request> asked(requests.size());
  std::vector<size_t> sent(requests.size(), sizeof(Request));
  std::vector<size_t> received = sent;
  LS_TRY(AllToAll(requests.data(), sent, asked.data(), received));
  std::string answers;
  for (const Request& request : asked) Answer(request, answers);
  std::ranges::transform(asked, sent.begin(), &Request::ReplyBytes);
  std::ranges::transform(requests, received.begin(), &Request::ReplyBytes);
  replies_.resize(std::reduce(received.begin(), received.end()));
  LS_TRY(AllToAll(answers.data(), sent, replies_.data(), received));
  return std::ranges::count(asked, Wish::kDone, &Request::wish) < std::ssize(asked);
}

absl::Status ShardService::AllToAll(const void* out, std::span<const size_t> sent, void* in,
                                    std::span<const size_t> received) {
  if (peers_ != nullptr) return peers_->AllToAll(out, sent, in, received);
  std::memcpy(in, out, sent.front());
  return absl::OkStatus();
}

void ShardService::Answer(const Request& request, std::string& out) {
  if (request.wish == Wish::kDone || request.wish == Wish::kNothing) return;
  const char* const shard = memory_.PlaceOf(map_, request.shard).data();
  if (request.wish == Wish::kRead) {
    out.append(shard + request.offset, request.bytes);
    return;
  }
  Reply reply;
  if (request.wish == Wish::kCheck) {
    reply.is_ok = memory_.Holds(map_, request.shard, own_);
  } else {
    const auto read = [&](size_t offset, size_t bytes, std::string&) {
      return std::string_view(shard + map_.Cut(offset, bytes).front().in_shard, bytes);
    };
    const absl::StatusOr<WrittenFile> file =
        write_(request.draft.data(), map_, request.shard, read);
    reply = {file.ok(), file.value_or(WrittenFile())};
  }
  out.append(reinterpret_cast<const char*>(&reply), sizeof(reply));
}

}  // namespace lockstep
